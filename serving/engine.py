"""`Engine`: checks the requests, and joins the scheduler, the runner and a loop."""

import atexit
import os
from collections.abc import Iterable, Sequence, Set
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
from streamscope.serving import loops
from streamscope.serving.blocks import BlockManager
from streamscope.serving.request import Request, Sampling
from streamscope.serving.runner import Runner
from streamscope.serving.scheduler import Scheduler
from streamscope.serving.trace import EngineTrace


class Engine:
    """Answers many requests at once. Use it from one thread at a time.

    The keywords are the fields of `EngineSwitches`. With `trace`, the run is recorded into that file.
    """

    def __init__(self, model: Model, *, trace: str | os.PathLike[str] | None = None, **switches: Any) -> None:
        self.switches = s = EngineSwitches.of(switches)
        if len(model.device.members) > 1:
            raise ValueError(
                "the engine has one stream, so it cannot spread a model over several GPUs. Name one"
            )
        self._trace = EngineTrace(model, trace)
        self.model, self._n_blocks = self._trace.model, -(-s.cache_tokens // s.block_size)
        self.n_ctx = model.config.usable_context(s.cache_tokens)
        cache = KVCache(self.model, self._n_blocks * s.block_size, 1, "Use a smaller cache_tokens.")
        self._runner: Runner | None = Runner(self.model, cache, s, self.n_ctx)
        self._numbers, self._unfinished = count(), dict[Request, None]()
        self._start_afresh(self._runner, must_wait=False)
        self._trace.start(s)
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
        requests = [self._checked(*each, stop_ids) for each in zip(prompts, *settings, strict=True)]
        try:
            for request in requests:
                self._add(request)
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
        return self._add(self._checked(prompt, max_tokens, sampler, stop_ids))

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def step(self) -> list[Request]:
        """One turn of the loop. Gives the requests whose answers grew or ended in it, which may be none."""
        runner = self._open_runner()
        if not self.has_work:
            return []
        try:
            advanced = next(self._steps)
        except BaseException:  # the scheduler may have counted on work that was never launched
            self._start_afresh(runner, must_wait=True)
            raise
        for request in advanced:
            if request.finish_reason:
                del self._unfinished[request]
        self._trace.note_if_idle(self.scheduler)
        return advanced

    def cancel(self, request: Request) -> None:
        """Its answer stays as it is, and its blocks are freed. A request that has ended is left alone."""
        if request in self._unfinished:
            del self._unfinished[request]
            self.scheduler.finish(request, "cancelled")
            self._trace.cancelled(request)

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
                self._trace.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with suppress(*[RuntimeError] if error_type else []):  # a fault would only be repeated
            self.close()

    def _start_afresh(self, runner: Runner, *, must_wait: bool) -> None:
        """With an empty cache. Requests that were under way are computed again, as after a preemption."""
        s = self.switches
        self.scheduler = Scheduler(s, BlockManager(self._n_blocks, s.block_size, prefix_cache=s.prefix_cache))
        self._unfinished = {each: None for each in self._unfinished if not each.finish_reason}
        for request in self._unfinished:
            request.n_computed, request.n_on_device, request.block_table = 0, 0, []
            self.scheduler.add(request)
        self._steps = self._loop(runner, must_wait=must_wait)

    def _loop(self, runner: Runner, *, must_wait: bool) -> loops.Steps:
        if must_wait:  # an interrupted step may still be using the pinned memory
            runner.stream.synchronize()
        loop = loops.overlapping if self.switches.overlap else loops.plain
        yield from loop(*self._trace.following(loop, self.scheduler, runner.launch))

    def _open_runner(self) -> Runner:
        if not self._runner:
            raise RuntimeError("this Engine is closed: make a new one")
        return self._runner

    def _add(self, request: Request) -> Request:
        request.number, self._unfinished[request] = next(self._numbers), None
        self.scheduler.add(request)
        self._trace.added(request)
        return request

    def _checked(self, prompt: Any, max_tokens: Any, sampler: Any, stop_ids: Any) -> Request:
        self._open_runner()
        config, stops = self.model.config, _ids_of_stops(stop_ids)
        if not (ids := whole_numbers(prompt, "a prompt")):
            raise ValueError("a prompt needs at least one token")
        check_ids(ids + stops, config.vocab_size)
        if not isinstance(max_tokens, Integral) or int(max_tokens) < 1:
            raise ValueError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r}")
        if len(ids) + int(max_tokens) - 1 > self.n_ctx:  # the last token is never computed
            limit = "the model's sliding window" if self.n_ctx == config.window else "the cache"
            raise ValueError(
                f"a prompt of {len(ids)} tokens and an answer of {max_tokens} can never fit: "
                f"{limit} holds {self.n_ctx}"
            )
        if not isinstance(sampler, Sampler | None):
            raise ValueError(f"a sampler must be a Sampler, which can run on the device, not {sampler!r}")
        # A copy checks the settings again. Without a seed, it also gives each request numbers of its own.
        sampling = Sampling(*replace(sampler).device_settings(config.vocab_size)) if sampler else Sampling()
        return Request(ids, int(max_tokens), sampling, frozenset(stops))


def _ids_of_stops(stop_ids: Any) -> list[int]:
    return whole_numbers([*stop_ids] if isinstance(stop_ids, Set) else stop_ids, "stop_ids")


def _one_each(values: Any, prompts: list[Sequence[int]], name: str) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range):
        return [values] * len(prompts)
    if len(values) != len(prompts):
        raise ValueError(f"{name} has {len(values)} entries, for {len(prompts)} prompts")
    return list(values)
