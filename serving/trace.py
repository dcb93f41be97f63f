"""What a recording says about the engine: its steps, their batches, and each request's prompt and tokens."""

import os
from collections.abc import Callable
from functools import partial

from streamscope.common.switches import EngineSwitches
from streamscope.llama.model import Model
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.trace import RunFile, describe_token, vocabulary_of
from streamscope.serving.loops import Launch, Launched, Schedule, Update
from streamscope.serving.request import Request
from streamscope.serving.scheduler import Batch, Scheduler
from streamscope.tracing.records import Asked, SequencePart, StepBegan, Switched


class EngineTrace:
    """It reports to the device's tracer. With a path, the engine gets a tracer of its own for that file."""

    def __init__(self, model: Model, path: str | os.PathLike[str] | None) -> None:
        self._file = None if path is None else RunFile(model, path)
        self.model = self._file.model if self._file else model
        self._tracer, self._span = self.model.device.tracer, self.model.device.span
        self._vocabulary = vocabulary_of(model) if self._tracer.is_recording else None
        self._texts: dict[Request, TextStream] = {}

    def start(self, switches: EngineSwitches) -> None:
        self._tracer.emit(Switched(self._tracer.now(), vars(switches), self.model.device.describe()))
        if self._file:
            self._file.start()

    def finish(self) -> None:
        if self._file:
            self._file.finish()

    def following(
        self, loop: Callable[..., object], scheduler: Scheduler, launch: Launch
    ) -> tuple[Schedule, Launch, Update]:
        """The three calls of a loop, each marked on the host's timeline."""
        if not self._tracer.is_recording:
            return scheduler.schedule, launch, scheduler.update
        self._tracer.follow(loop)
        return (
            partial(self._schedule, scheduler),
            partial(self._launch, launch),
            partial(self._update, scheduler),
        )

    def added(self, request: Request) -> None:
        if self._vocabulary:
            self._texts[request] = TextStream(self._vocabulary, request.prompt)
            self._tracer.emit(
                Asked(self._tracer.now(), self._vocabulary.decode(request.prompt), request.number)
            )

    def cancelled(self, request: Request) -> None:
        self._texts.pop(request, None)

    def note_if_idle(self, scheduler: Scheduler) -> None:
        """The time until the next request comes is part of no step."""
        if not scheduler.has_work:
            self._tracer.emit(StepBegan(self._tracer.now(), name="no requests", is_partial=True))

    def _schedule(self, scheduler: Scheduler) -> Batch | None:
        began = self._tracer.now()
        with self._span("schedule", "work"):
            batch = scheduler.schedule()
        chunks = batch.chunks if batch else []
        n_prompt_tokens = sum(
            c.end - c.start for c in chunks if c.start < len(c.request.prompt) or c.end - c.start > 1
        )
        self._tracer.emit(StepBegan(began, n_prompt_tokens=n_prompt_tokens))
        return batch

    def _launch(self, launch: Launch, batch: Batch) -> Launched:
        parts = [SequencePart(c.request.number, c.start, c.end - c.start) for c in batch.chunks]
        with self._span("launch", "enqueue"):
            self._tracer.begin_pass(0, sum(part.n_tokens for part in parts), parts)
            return launch(batch)

    def _update(self, scheduler: Scheduler, batch: Batch, tokens: list[int]) -> list[Request]:
        assert self._vocabulary
        with self._span("update", "work"):
            advanced = scheduler.update(batch, tokens)
            for request in advanced:
                stream = self._texts.pop(request) if request.finish_reason else self._texts[request]
                token = None if request.finish_reason == "error" else request.answer[-1]
                text = "" if token is None else stream.push(token)
                text += stream.finish() if request.finish_reason else ""
                now = self._tracer.now()
                self._tracer.emit(describe_token(self._vocabulary, now, token, text, None, request.number))
        return advanced
