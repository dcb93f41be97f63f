"""`Engine`: checks the requests, and joins the scheduler, the runner and a loop."""

import atexit
import os
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import count
from numbers import Integral
from typing import Any, Self

from streamscope.common.switches import EngineSwitches
from streamscope.llama.batch import check_ids, whole_numbers
from streamscope.llama.errors import NonFiniteLogitsError
from streamscope.llama.kv_cache import KVCache
from streamscope.llama.model import Model
from streamscope.llama.sampling import Sampler
from streamscope.serving.loops import overlapping, plain
from streamscope.serving.request import FinishReason, Request, Sampling
from streamscope.serving.runner import Runner
from streamscope.serving.scheduler import Scheduler, make_scheduler
from streamscope.serving.trace import EngineTrace


class Engine:
    """Answers many requests at once. Use it from one thread at a time.

    The keywords are the fields of `EngineSwitches`. With `trace`, the run is recorded into that file.
    """

    def __init__(
        self,
        model: Model,
        *,
        trace: str | os.PathLike[str] | None = None,
        _make_scheduler: Callable[[EngineSwitches], Scheduler] = make_scheduler,
        **switches: Any,
    ) -> None:
        self._make_scheduler = _make_scheduler
        chosen = EngineSwitches.of(switches)
        if len(model.device.members) > 1:
            raise ValueError("the engine has one stream, so it cannot spread a model over several GPUs")
        self.trace = EngineTrace(model, trace)
        self.model, self._numbers, self._unfinished = self.trace.model, count(), dict[Request, None]()
        self._runner: Runner | None = None
        self._was_interrupted = False
        self.switch(chosen)
        self.trace.start()
        if trace is not None:
            atexit.register(self.close)

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        max_tokens: int | Sequence[int],
        samplers: Sampler | Sequence[Sampler | None] | None = None,
        stop_ids: Iterable[int] = (),
    ) -> list[list[int]]:
        """The answers, in the order of the prompts. If one prompt is refused, none is begun."""
        prompts, stop_ids = list(prompts), _ids_of_stops(stop_ids)
        settings = _one_each(max_tokens, prompts, "max_tokens"), _one_each(samplers, prompts, "samplers")
        requests = [self.checked(*each, stop_ids) for each in zip(prompts, *settings, strict=True)]
        try:
            for request in requests:
                self.submit(request)
            for request in requests:
                while not request.finish_reason:
                    self.step()
        finally:  # as after ctrl+c
            for request in requests:
                self.cancel(request)
        if any(request.finish_reason == "error" for request in requests):
            raise NonFiniteLogitsError
        return [request.answer for request in requests]

    def add(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampler: Sampler | None = None,
        stop_ids: Iterable[int] = (),
    ) -> Request:
        """It joins the batch in a later step. A bad one raises ValueError, and changes nothing."""
        return self.submit(self.checked(prompt, max_tokens, sampler, stop_ids))

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def step(self) -> list[Request]:
        """One turn of the loop. Gives the requests whose answers grew or ended in it, which may be none."""
        runner = self._open_runner()
        if not self.has_work:
            return []
        if self._was_interrupted:  # that step may still be using the pinned memory
            runner.stream.synchronize()
            self._was_interrupted = False
        try:
            advanced = next(self._steps)
        except BaseException:  # the scheduler may have counted on work that was never launched
            self._start_afresh(runner)
            self._was_interrupted = True
            raise
        for request in advanced:
            if request.finish_reason:
                del self._unfinished[request]
                self.trace.ended(request)
        self.trace.note_if_idle(self.scheduler)
        return advanced

    def cancel(self, request: Request, reason: FinishReason = "cancelled") -> None:
        """Its answer stays as it is, and its blocks are freed. A request that has ended is left alone."""
        if request in self._unfinished:
            del self._unfinished[request]
            self.scheduler.finish(request, reason)
            self.trace.ended(request)
            self.trace.note_if_idle(self.scheduler)

    def close(self) -> None:
        """Cancel all requests, wait for what is queued, and finish the recording. It may be called twice."""
        for request in list(self._unfinished):
            self.cancel(request)
        if runner := self._runner:
            self._runner = None
            del self._steps
            self.scheduler.queued.clear()
            try:
                with self.model.device.span("drain", "drain"):
                    runner.stream.synchronize()
                runner.stream.close()
            finally:
                atexit.unregister(self.close)
                self.trace.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(*[RuntimeError] if error_type else []):  # a fault would only be repeated
            self.close()

    # For the server. These are not part of the public API.

    def switch(self, switches: EngineSwitches) -> None:
        """Go on with these, and a new cache. If they are refused, nothing changes."""
        n_ctx = self.model.config.usable_context(switches.cache_tokens)
        for request in self._unfinished:
            self._check_fit(request, n_ctx)
        if old := self._runner:
            old.stream.synchronize()
        cache = KVCache(self.model, switches.n_blocks * switches.block_size, 1, "Use a smaller cache_tokens.")
        self._runner = Runner(self.model, cache, switches, n_ctx)
        self.switches, self.n_ctx = switches, n_ctx
        self._start_afresh(self._runner)
        self.trace.switched(switches, self.scheduler)
        if old:
            old.stream.close()

    def bind_every_shape(self) -> None:
        self._open_runner().bind_every_shape()

    def submit(self, request: Request) -> Request:
        self._check_fit(request, self.n_ctx)  # the cache may have become smaller
        request.number, self._unfinished[request] = next(self._numbers), None
        self.scheduler.add(request)
        self.trace.added(request)
        return request

    def checked(self, prompt: Any, max_tokens: Any, sampler: Any, stop_ids: Any) -> Request:
        """A request that is ready to be submitted. Any thread may ask."""
        self._open_runner()
        config, stops = self.model.config, _ids_of_stops(stop_ids)
        if not (ids := whole_numbers(prompt, "a prompt")):
            raise ValueError("a prompt needs at least one token")
        check_ids(ids + stops, config.vocab_size)
        if not isinstance(max_tokens, Integral) or int(max_tokens) < 1:
            raise ValueError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r}")
        if not isinstance(sampler, Sampler | None):
            raise ValueError(f"a sampler must be a Sampler, which can run on the device, not {sampler!r}")
        # A copy checks the settings again. Without a seed, it also gives each request numbers of its own.
        sampling = Sampling(*replace(sampler).device_settings(config.vocab_size)) if sampler else Sampling()
        self._check_fit(request := Request(ids, int(max_tokens), sampling, frozenset(stops)), self.n_ctx)
        return request

    def _check_fit(self, request: Request, n_ctx: int) -> None:
        if len(request.prompt) + request.max_tokens - 1 > n_ctx:  # the last token is never computed
            limit = "the model's sliding window" if n_ctx == self.model.config.window else "the cache"
            raise ValueError(
                f"a prompt of {len(request.prompt)} tokens and an answer of {request.max_tokens} can never "
                f"fit: {limit} holds {n_ctx}"
            )

    def _start_afresh(self, runner: Runner) -> None:
        """With an empty cache. Requests that were under way are computed again, as after a preemption."""
        s = self.switches
        self.scheduler = self._make_scheduler(s)
        self._unfinished = {each: None for each in self._unfinished if not each.finish_reason}
        for request in self._unfinished:
            request.n_preemptions += bool(request.n_computed)
            request.n_computed, request.n_on_device, request.block_table = 0, 0, []
            self.scheduler.add(request)
        loop = overlapping if s.overlap else plain
        self._steps = loop(*self.trace.following(loop, self.scheduler, runner.launch))

    def _open_runner(self) -> Runner:
        if not self._runner:
            raise RuntimeError("this Engine is closed: make a new one")
        return self._runner


def _ids_of_stops(stop_ids: Any) -> list[int]:
    return whole_numbers([*stop_ids] if isinstance(stop_ids, Set) else stop_ids, "stop_ids")


def _one_each(values: Any, prompts: list[Sequence[int]], name: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range):
        return [values] * len(prompts)
    if len(values) != len(prompts):
        raise ValueError(f"{name} has {len(values)} entries, for {len(prompts)} prompts")
    return list(values)
