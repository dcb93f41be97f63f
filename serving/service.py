"""The server's main thread. It owns the engine, and between two steps it does what other threads ask for.

Nothing here ever waits for a client. Text is put down for a reader, who takes it when it can.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from time import perf_counter_ns
from typing import NamedTuple

from streamscope.common.switches import EngineSwitches
from streamscope.common.traffic import Visit
from streamscope.llama.sampling import Sampler
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.text.tokenizer import Prompt, Vocabulary
from streamscope.serving.answer_text import AnswerText
from streamscope.serving.engine import Engine
from streamscope.serving.request import FinishReason, Origin, Request


class Piece(NamedTuple):
    text: str
    n_tokens: int  # of the answer so far
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Job:
    """A client's request. This thread adds to `pieces`, and the web's thread takes from them."""

    request: Request
    text: AnswerText
    pieces: deque[Piece] = field(default_factory=deque)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    on_end: Callable[[], None] = lambda: None  # for the web's thread


class Service:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, context: int) -> None:
        self.engine, self.vocabulary, self._context = engine, vocabulary, context
        self.tracer, self._span = engine.model.device.tracer, engine.model.device.span
        self.wake_readers: Callable[[list[Job]], object] = lambda jobs: None
        self.n_preparing = 0  # requests that another thread is turning into tokens
        self._inbox = SimpleQueue[Callable[[], object]]()
        self._jobs: dict[Request, Job] = {}
        self._own: list[Request] = []  # those of our own traffic
        self._visits, self._last_traffic = deque[Visit](), list[Visit]()
        self._steps_since_visit, self._is_open = 0, True
        engine.bind_every_shape()
        with suppress(ValueError):  # if the template is broken, each chat will hear of it
            vocabulary.encode_prompt("Hello")  # this starts the template's process

    # Any thread may call these

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have."""
        return min(self._context, self.engine.n_ctx)

    def call_soon(self, command: Callable[[], object]) -> None:
        self._inbox.put(command)

    def job(
        self,
        prompt: Prompt,
        max_tokens: int,
        sampler: Sampler | None,
        stops: Sequence[str],
        *,
        ignore_eos: bool,
    ) -> Job:
        stop_ids = () if ignore_eos else self.engine.model.stop_ids
        stream = TextStream(self.vocabulary, prompt.ids if prompt.is_continued else ())
        return Job(self.engine.checked(prompt.ids, max_tokens, sampler, stop_ids), AnswerText(stream, stops))

    # The loop

    def run(self) -> None:
        with self.engine:
            self.engine.trace.note_if_idle(self.engine.scheduler)
            try:
                while self._is_open:
                    self._turn()
            finally:
                for request in (requests := list(self._jobs)):
                    self.engine.cancel(request)
                self._pass_on(requests)

    def run_traffic(self, visits: list[Visit]) -> None:
        """With no clients, until all of it is answered."""
        with self.engine:
            self.send_traffic(visits)
            while self._visits or self.engine.has_work:
                self._turn()

    def _turn(self) -> None:
        if not (self.engine.has_work or self._visits):
            self._wait_for_a_command()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
        self._let_visits_in()
        if self._is_open:
            self._pass_on(self.engine.step())

    def _wait_for_a_command(self) -> Callable[[], object]:
        if self.n_preparing:
            return self._inbox.get()
        with self.tracer.holding():  # so that a recording does not consist of waiting for clients
            return self._inbox.get()

    def _pass_on(self, advanced: list[Request]) -> None:
        if not (jobs := [self._jobs[each] for each in advanced if each in self._jobs]):
            return
        with self._span("text", "work"):
            for job in jobs:
                request, reason = job.request, job.request.finish_reason
                token = request.answer[-1] if reason in (None, "length") else None
                text = job.text.push(token, is_last=bool(reason))
                if job.text.has_stopped:
                    self.engine.cancel(request, reason := "stop")
                if text or reason:
                    job.pieces.append(Piece(text, len(request.answer), reason))
                if reason:
                    del self._jobs[request]
            self.wake_readers(jobs)  # once for all: each call hands Python's lock to the other thread

    # Commands, for `call_soon`

    def submit(self, job: Job) -> None:
        self._jobs[job.request] = job
        try:
            self.engine.submit(job.request)
        except ValueError:  # it was checked before a switch made the cache smaller
            job.request.finish_reason = "cancelled"
            self._pass_on([job.request])

    def drop(self, job: Job) -> None:
        """Its client has gone."""
        if self._jobs.pop(job.request, None):
            self.engine.cancel(job.request)

    def send_traffic(self, visits: list[Visit] | None = None) -> None:
        """By default, the same as last time."""
        self._last_traffic = visits or self._last_traffic
        if not self._last_traffic:
            raise ValueError("There has been no demo traffic yet. Press d.")
        self._visits.extend(self._last_traffic)

    def stop_traffic(self) -> None:
        self._visits.clear()
        for request in self._own:
            self.engine.cancel(request)

    def switch(self, switches: EngineSwitches) -> None:
        """If nothing is going on, the last traffic comes again, so that there is something to compare."""
        self.engine.switch(switches)
        with self.tracer.holding():
            self.engine.bind_every_shape()
        self.engine.trace.note_if_idle(self.engine.scheduler)
        if self._last_traffic and not (self.engine.has_work or self._visits):
            self.send_traffic()

    def close(self) -> None:
        self._is_open = False

    # Our own traffic

    def _let_visits_in(self) -> None:
        self._steps_since_visit += 1
        while self._visits and (
            self._visits[0].after_steps <= self._steps_since_visit or not self.engine.has_work
        ):
            self._steps_since_visit = 0
            self.ask(self._visits.popleft(), may_cut=True)

    def ask(self, visit: Visit, *, may_cut: bool) -> None:
        origin = Origin(visit.question, False, perf_counter_ns())
        with self._span("tokenize", "work"):
            try:
                ids = self.vocabulary.encode_prompt(visit.question, system=visit.system).ids
            except ValueError:  # the model takes no system message
                ids = self.vocabulary.encode_prompt(f"{visit.system or ''} {visit.question}", raw=True).ids
        if may_cut:
            ids = ids[-max(1, self.context // 2, self.context - visit.max_tokens) :]
        elif len(ids) >= self.context:
            raise ValueError(
                f"the question has {len(ids)} tokens, and the context {self.context}: shorten it"
            )
        n_new = max(1, min(visit.max_tokens, self.context - len(ids)))
        request = self.engine.checked(ids, n_new, None, self.engine.model.stop_ids)
        request.origin = origin
        self._own = [*(each for each in self._own if not each.finish_reason), self.engine.submit(request)]
