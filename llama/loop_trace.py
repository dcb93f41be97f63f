"""How `Context(trace=...)` follows a loop that we did not write."""

import os
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import torch

from streamscope.llama.batch import Batch
from streamscope.llama.model import Model
from streamscope.llama.sampling import Choose, SampledToken, recorder_of_logits
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.trace import RunFile, describe_token, vocabulary_of
from streamscope.tracing.records import Asked, Guessed, StepBegan, Token


@dataclass
class _Step:
    seq_id: int
    position: int  # of its token
    prompt: list[int]  # empty if it goes on with a sequence
    token: int | SampledToken | None = None
    logits: torch.Tensor | None = None
    has_read: bool = False
    time: int = 0  # the end of its last call
    began: int = 0
    guesses: list[int] = field(default_factory=list)  # that its pass checked. Its token follows those kept
    n_kept: int = 0


class LoopTrace:
    """Cuts a loop that we did not write into steps, from the calls that it makes.

    A step begins with a `decode`. Its token is the one that the next `decode` goes on with, or else the one
    that a sampler chose. If a batch's last tokens are all outputs, those after the first are guesses.
    The next batch's position then tells how many of them were kept.
    """

    def __init__(self, model: Model, path: str | os.PathLike[str], *, has_logits: bool) -> None:
        self.file = RunFile(model, path)
        self.model, self._recorder, self._vocabulary = (
            self.file.model,
            self.file.recorder,
            vocabulary_of(model),
        )
        self._text, self._has_logits = TextStream(self._vocabulary), has_logits
        # The present one, and any whose token the device has yet to choose.
        self._steps: deque[_Step] = deque()
        self._lengths: dict[int, int] = {}  # of each sequence
        self._queued: dict[int, SampledToken] = {}  # by position, until its step has ended

    # The loop's calls

    def decode(self, batch: Batch) -> None:
        step, end = self._steps[-1] if self._steps else None, batch.position + len(batch.tokens)
        if not (step and batch.is_on_device):
            n_guesses = self._count_guesses(batch)
            given, guesses = (
                batch.tokens[: len(batch.tokens) - n_guesses],
                batch.tokens[len(batch.tokens) - n_guesses :],
            )
            places = range(step.position, step.position + len(step.guesses) + 1) if step else range(0)
            follows = step is not None and step.seq_id == batch.seq_id and batch.position in places
            goes_on = len(given) == 1 and (follows or self._lengths.get(batch.seq_id) == batch.position)
            if step and follows and goes_on:
                step.token, step.n_kept = given[0], batch.position - step.position
            elif step and step.prompt:  # nothing followed from them, so those were no guesses
                step.prompt, step.guesses = step.prompt + step.guesses, []
            prompt = [] if goes_on else given
            self._begin_step(_Step(batch.seq_id, end - n_guesses, prompt, guesses=guesses))
            self._queued.clear()
        elif step.has_read or batch.position > step.position:  # else it is running ahead, within this step
            self._begin_step(_Step(step.seq_id, step.position + 1, []))
        self._lengths[batch.seq_id] = end

    def _count_guesses(self, batch: Batch) -> int:
        n, outputs = len(batch.tokens), batch.output_indices
        is_whole_prompt = len(outputs) == n and not batch.position
        are_the_last = self._has_logits and outputs == list(range(n - len(outputs), n))
        return len(outputs) - 1 if outputs and are_the_last and not is_whole_prompt else 0

    def read(self, values: torch.Tensor) -> None:
        self._steps[-1].has_read = True
        if self._has_logits:
            recorder_of_logits[values.untyped_storage()] = self.sample
            if values.numel() == values.shape[-1] and self._recorder.times_each_kernel:
                # A copy, for the candidates: the caller may change them.
                self._steps[-1].logits = torch.from_numpy(values.numpy().flatten())

    def sample(self, choose: Choose, logits: torch.Tensor) -> int:
        if not self._steps:  # the recording has ended
            return choose(logits)
        with self.model.device.span("sample", "sample"):
            self._steps[-1].token = token = choose(logits)
        return token

    def queued(self, token: SampledToken, position: int) -> None:
        self._queued[position], token._on_wait = token, self.wait

    def wait(self, token: SampledToken) -> None:
        if self._steps and token is self._queued.get((step := self._steps[-1]).position + 1):
            self._begin_step(_Step(step.seq_id, step.position + 1, []))
        if self._steps and token is self._queued.get(self._steps[-1].position):
            self._steps[-1].has_read = True

    def finish(self, lengths: list[int]) -> None:
        """The sequences' lengths tell what became of the last guesses."""
        if self._steps and (step := self._steps[-1]).guesses:
            step.n_kept = max(0, lengths[step.seq_id] - step.position)
            if step.prompt and step.n_kept == len(step.guesses):  # a text that was only scored
                step.prompt, step.guesses, step.n_kept = step.prompt + step.guesses, [], 0
        self.file.finish(self._end_last_step)

    # The steps

    def _end_last_step(self) -> None:
        self._end_step()
        if len(self._steps) > 1 and not self._steps[-1].has_read and self._steps[-1].token is None:
            self._steps.pop()  # a last `decode` whose results nobody read gave no token
        self._report_tokens(is_end=True)

    def _begin_step(self, step: _Step) -> None:
        self._end_step()
        self._steps.append(step)
        self._report_tokens(is_end=False)
        step.began, n_prompt_tokens = (
            self._recorder.now(),
            len(step.prompt + step.guesses) if step.prompt else 0,
        )
        self._recorder.emit(StepBegan(step.began, step.position, n_prompt_tokens))

    def _end_step(self) -> None:
        if self._steps:
            step = self._steps[-1]
            if step.prompt:
                self._recorder.emit(Asked(step.began, self._vocabulary.decode(step.prompt), step.seq_id))
            if step.guesses:
                self._recorder.emit(
                    Guessed(step.began, [*map(self._vocabulary.spell, step.guesses)], step.n_kept)
                )
            sampled = self._queued.pop(step.position, None)
            step.token, step.time = sampled if step.token is None else step.token, self._recorder.last_call

    def _report_tokens(self, *, is_end: bool) -> None:
        """In order, as far as they are known. The newest stays back, to get any text that is left."""
        while len(self._steps) > (0 if is_end else 2):
            step = self._steps[0]
            token = step.token._if_arrived() if isinstance(step.token, SampledToken) else step.token
            if token is None and step.token is not None and not is_end:
                return
            self._steps.popleft()
            if step.prompt:
                self._text = TextStream(self._vocabulary, step.prompt)
            for i, kept in enumerate(step.guesses[: step.n_kept], -step.n_kept):  # each at its own instant
                self._recorder.emit(
                    partial(Token, step.time + i, kept, self._text.push(kept), [], step.seq_id)
                )
            text = "" if token is None else self._text.push(token)
            if not self._steps or self._steps[0].prompt:
                text += self._text.finish()
            logits = None if step.guesses else step.logits
            describe = partial(describe_token, self._vocabulary, step.time, token, text, logits, step.seq_id)
            self._recorder.emit(describe)
