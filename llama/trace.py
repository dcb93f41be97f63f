"""What a recording says about a model and its tokens, and how `Context(trace=...)` follows a loop."""

import copy
import os
import platform
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

import torch
import triton

from streamscope.common.paths import short_path, shorten_own_paths
from streamscope.kernels.bandwidth import read_bandwidth
from streamscope.llama.batch import Batch
from streamscope.llama.errors import CheckpointError, DownloadError
from streamscope.llama.model import Model
from streamscope.llama.sampling import Choose, SampledToken, recorder_of_logits, top_candidates
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.text.tokenizer import IdsAsText, Tokenizer, Vocabulary
from streamscope.runtime.device import Device
from streamscope.tracing.file import RecordingWriter
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.records import Asked, RunInfo, StepBegan, Stopped, Token

_CANDIDATES = 5


def describe_run(name: str, device: Device, model: Model | None, bandwidth: float | None) -> RunInfo:
    software = f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}"
    return RunInfo(
        model=short_path(name),
        dtype=str(model.dtype if model else torch.float32).removeprefix("torch."),
        device=device.kind,
        machine=device.hardware(),
        software=software,
        date=date.today().isoformat(),
        n_layers=model.config.n_layers if model else 0,
        bandwidth=bandwidth,
        timing=device.timing_note,
        modelled=list(device.modelled),
        event_cost=device.event_cost,
    )


def describe_token(
    vocabulary: Vocabulary,
    time: int,
    token: int | None,
    text: str,
    logits: torch.Tensor | None,
    sequence: int = 0,
) -> Token:
    likeliest = [] if logits is None else top_candidates(logits, _CANDIDATES)
    return Token(
        time, token, text, [(vocabulary.spell(each), round(p, 5)) for each, p in likeliest], sequence
    )


def vocabulary_of(model: Model) -> Vocabulary:
    if model.files:
        with suppress(CheckpointError, DownloadError):  # a model need not have a tokenizer
            return Tokenizer(model.files)
    return IdsAsText(model.config.vocab_size)


class RunFile:
    """The recording that `trace=` asks for. What runs on its `model` goes into it, and nothing else does."""

    def __init__(self, model: Model, path: str | os.PathLike[str]) -> None:
        self._writer = RecordingWriter(Path(path))
        self.recorder = Recorder(self._writer.add, follows_caller=True, time_every=model.device.time_every)
        name = model.files.name if model.files else "random weights"
        self._info = describe_run(name, model.device, model, read_bandwidth(model.device))
        self.model = replace(model, device=copy.copy(model.device))
        self.model.device.trace(self.recorder)
        self._open, self._process = ExitStack(), os.getpid()

    def start(self) -> None:
        self._open.enter_context(self._writer)
        self._open.enter_context(self.recorder)
        self.recorder.emit(self._info)
        self.recorder.flush()

    def finish(self, last_records: Callable[[], object] = lambda: None) -> None:
        """The recording ends with the last call, whatever the program did after that."""
        if os.getpid() != self._process:
            return  # a forked child must not write to its parent's file
        last_records()
        self.recorder.emit(Stopped(self.recorder.last_call + 1, "stopped"))
        self._open.close()
        if self._writer.problem:
            message = shorten_own_paths(f"{self._writer.path}: {self._writer.problem}")
            if not (error := sys.exception()):
                raise OSError(message)
            error.add_note(message)  # the error that ended the caller's loop comes first


@dataclass
class _Step:
    seq_id: int
    position: int  # of its token
    prompt: list[int]  # empty if it goes on with a sequence
    token: int | SampledToken | None = None
    logits: torch.Tensor | None = None
    has_read: bool = False
    time: int = 0  # the end of its last call


class LoopTrace:
    """Cuts a loop that we did not write into steps, from the calls that it makes.

    A step begins with a `decode`. Its token is the one that the next `decode` goes on with, or else the one
    that a sampler chose.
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
            goes_on = self._lengths.get(batch.seq_id) == batch.position and len(batch.tokens) == 1
            if step and goes_on and (step.seq_id, step.position) == (batch.seq_id, batch.position):
                step.token = batch.tokens[0]
            self._begin_step(_Step(batch.seq_id, end, [] if goes_on else batch.tokens))
            self._queued.clear()
        elif step.has_read or batch.position > step.position:  # else it is running ahead, within this step
            self._begin_step(_Step(step.seq_id, step.position + 1, []))
        self._lengths[batch.seq_id] = end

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

    def finish(self) -> None:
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
        if step.prompt:
            self._recorder.emit(
                Asked(self._recorder.now(), self._vocabulary.decode(step.prompt), step.seq_id)
            )
        self._recorder.emit(StepBegan(self._recorder.now(), step.position, len(step.prompt)))

    def _end_step(self) -> None:
        if self._steps:
            step = self._steps[-1]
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
            text = "" if token is None else self._text.push(token)
            if not self._steps or self._steps[0].prompt:
                text += self._text.finish()
            describe = partial(
                describe_token, self._vocabulary, step.time, token, text, step.logits, step.seq_id
            )
            self._recorder.emit(describe)
