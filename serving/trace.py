"""What a recording says about the engine: its steps and batches, each request's way, and the blocks."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter_ns

from streamscope.common.switches import EngineSwitches
from streamscope.llama.model import Model
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.trace import RunFile, vocabulary_of
from streamscope.serving.loops import Launch, Launched, Schedule, Update
from streamscope.serving.request import Request
from streamscope.serving.scheduler import Batch, Chunk, Scheduler
from streamscope.tracing import records


class EngineTrace:
    """It reports to the device's tracer. With a path, the engine gets a tracer of its own for that file."""

    def __init__(self, model: Model, path: str | os.PathLike[str] | None) -> None:
        self._file = None if path is None else RunFile(model, path)
        self.model = self._file.model if self._file else model
        self._tracer, self._span = self.model.device.tracer, self.model.device.span
        self._vocabulary = vocabulary_of(model) if self._tracer.is_recording else None
        self._texts: dict[Request, TextStream] = {}
        self._running: dict[Request, tuple[records.RequestState, int]] = {}  # with its preemptions so far
        self._last_blocks: object = None

    def start(self) -> None:
        if self._file:
            self._file.start()

    def finish(self) -> None:
        if self._file:
            self._file.finish()

    def switched(self, switches: EngineSwitches, scheduler: Scheduler) -> None:
        weights = {} if self.model.quantization == "auto" else {"weights": self.model.quantization}
        device = self.model.device.describe()
        self._tracer.emit(records.Switched(self._tracer.now(), vars(switches) | weights, device))
        self._note_blocks(scheduler)

    def following(
        self, loop: Callable[..., object], scheduler: Scheduler, launch: Launch
    ) -> tuple[Schedule, Launch, Update]:
        """The three calls of a loop, each marked on the host's timeline."""
        if not self._tracer.is_recording:
            return scheduler.schedule, launch, scheduler.update
        self._tracer.follow(loop)
        schedule, update = partial(self._schedule, scheduler), partial(self._update, scheduler)
        return schedule, partial(self._launch, launch), update

    def added(self, request: Request) -> None:
        if self._vocabulary:
            self._texts[request], now = TextStream(self._vocabulary, request.prompt), self._tracer.now()
            text, is_private, came_at = request.origin or (self._vocabulary.decode(request.prompt), False, 0)
            since = max(0, now - (perf_counter_ns() - came_at)) if came_at else now
            self._tracer.emit(
                records.Arrived(now, request.number, since, len(request.prompt), text, is_private)
            )

    def ended(self, request: Request) -> None:
        if self._texts.pop(request, None) and request.finish_reason:
            self._running.pop(request, None)
            self._move(request, request.finish_reason)

    def note_if_idle(self, scheduler: Scheduler) -> None:
        """The time until the next request comes is part of no step."""
        if not scheduler.has_work:
            self._note_blocks(scheduler)
            self._tracer.emit(records.StepBegan(self._tracer.now(), name="no requests", is_partial=True))

    def _schedule(self, scheduler: Scheduler) -> Batch | None:
        began = self._tracer.now()
        with self._span("schedule", "work"):
            batch = scheduler.schedule()
        for request, (_, n_preemptions) in list(self._running.items()):
            if request.n_preemptions > n_preemptions:
                del self._running[request]
                self._move(request, "preempted")
        for chunk in (chunks := batch.chunks if batch else []):
            state: records.RequestState = "prompt" if _is_prompt(chunk) else "decoding"
            if self._running.get(chunk.request) != (now := (state, chunk.request.n_preemptions)):
                self._running[chunk.request] = now
                self._move(chunk.request, state)
        self._note_blocks(scheduler)
        n_prompt_tokens = sum(chunk.end - chunk.start for chunk in chunks if _is_prompt(chunk))
        self._tracer.emit(records.StepBegan(began, n_prompt_tokens=n_prompt_tokens))
        return batch

    def _launch(self, launch: Launch, batch: Batch) -> Launched:
        parts = [records.SequencePart(c.request.number, c.start, c.end - c.start) for c in batch.chunks]
        with self._span("launch", "enqueue"):
            self._tracer.begin_pass(0, sum(part.n_tokens for part in parts), parts)
            return launch(batch)

    def _update(self, scheduler: Scheduler, batch: Batch, tokens: list[int]) -> list[Request]:
        with self._span("update", "work"):
            advanced = scheduler.update(batch, tokens)
            for request in (each for each in advanced if each.finish_reason != "error"):
                stream, token = self._texts[request], request.answer[-1]
                text = stream.push(token) + (stream.finish() if request.finish_reason else "")
                self._tracer.emit(records.Token(self._tracer.now(), token, text, [], request.number))
        return advanced

    def _move(self, request: Request, state: records.RequestState) -> None:
        self._tracer.emit(records.Moved(self._tracer.now(), request.number, state, request.n_cached))

    def _note_blocks(self, scheduler: Scheduler) -> None:
        if not self._tracer.is_recording:
            return
        # A request that has left keeps its blocks while a queued step uses them.
        tables = {c.request.number: (*c.block_table,) for batch in scheduler.queued for c in batch.chunks}
        tables |= {each.number: (*each.block_table,) for each in scheduler.running}
        if (
            now := (len(scheduler.blocks.ref_counts), tables, [*scheduler.blocks.cached])
        ) != self._last_blocks:
            self._last_blocks = now
            self._tracer.emit(partial(_blocks, self._tracer.now(), *now))


def _is_prompt(chunk: Chunk) -> bool:
    """After a preemption, the answer so far is computed again as if it were a prompt."""
    return chunk.start < len(chunk.request.prompt) or chunk.end - chunk.start > 1 or not chunk.samples


def _blocks(
    time: int, n_blocks: int, tables: dict[int, tuple[int, ...]], cached: list[int]
) -> records.Blocks:
    seen, shared = set[int](), set[int]()
    for table in tables.values():
        shared |= seen.intersection(table)
        seen.update(table)
    of_each = [(sequence, _runs(table)) for sequence, table in tables.items()]
    return records.Blocks(time, n_blocks, of_each, _runs(sorted(shared)), _runs(sorted(cached)))


def _runs(blocks: Iterable[int]) -> records.BlockRuns:
    runs: records.BlockRuns = []
    for block in blocks:
        first, n = runs.pop() if runs and sum(runs[-1]) == block else (block, 0)
        runs.append((first, n + 1))
    return runs
