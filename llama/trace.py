"""What a recording says about a model and its tokens, and how `Context(trace=...)` follows a loop."""

import copy
import logging
import os
import platform
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from streamscope.llama.batch import Batch
from streamscope.llama.errors import CheckpointError, DownloadError
from streamscope.llama.model import Model
from streamscope.llama.sampling import current_trace, top_candidates
from streamscope.llama.text.text_stream import TextStream
from streamscope.llama.text.tokenizer import IdsAsText, Tokenizer, Vocabulary
from streamscope.runtime.bandwidth import read_bandwidth
from streamscope.runtime.device import Device
from streamscope.tracing.file import RecordingWriter
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.records import Asked, RunInfo, StepBegan, Stopped, Token

_CANDIDATES = 5


def describe_run(name: str, device: Device, model: Model | None, bandwidth: float | None) -> RunInfo:
    software = f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}"
    return RunInfo(
        model=name,
        dtype=str(model.dtype if model else torch.float32).removeprefix("torch."),
        device=device.kind,
        machine=device.hardware(),
        software=software,
        date=date.today().isoformat(),
        n_layers=model.config.n_layers if model else 0,
        bandwidth=bandwidth,
        timing=device.timing_note,
        modelled=list(device.modelled),
    )


def describe_token(
    vocabulary: Vocabulary, time: int, token: int | None, text: str, logits: torch.Tensor | None
) -> Token:
    likeliest = [] if logits is None else top_candidates(logits, _CANDIDATES)
    return Token(time, token, text, [(vocabulary.spell(each), round(p, 5)) for each, p in likeliest])


class _Choice(NamedTuple):
    token: int | None
    time: int
    logits: torch.Tensor | None = None


class LoopTrace:
    """Cuts a loop that we did not write into steps, from the calls that it makes.

    A step begins with a `decode`. Its token is the one that a sampler chooses, or else the one that the
    next `decode` goes on with.
    """

    def __init__(self, model: Model, path: str | os.PathLike[str]) -> None:
        self._writer = RecordingWriter(Path(path))
        self._recorder = Recorder(self._writer.add, follows_caller=True)
        name = model.files.name if model.files else "random weights"
        self._info = describe_run(name, model.device, model, read_bandwidth(model.device))
        self.model = replace(model, device=copy.copy(model.device))  # other contexts stay out of this file
        self.model.device.trace(self._recorder)
        self._vocabulary: Vocabulary = IdsAsText(model.config.vocab_size)
        if model.files:
            with suppress(CheckpointError, DownloadError):  # a model need not have a tokenizer
                self._vocabulary = Tokenizer(model.files)
        self._text = TextStream(self._vocabulary)
        self._open = ExitStack()
        self._next: tuple[int, int] | None = None  # the sequence and the position of this step's token
        self._choice: _Choice | None = None

    def start(self) -> None:
        """Only now is an older file replaced."""
        self._open.enter_context(self._writer)
        self._open.enter_context(self._recorder)
        self._recorder.emit(self._info)
        self._recorder.flush()

    def decode(self, batch: Batch) -> None:
        current_trace.set(self)
        if not batch.is_on_device:
            goes_on = self._next == (batch.seq_id, batch.position) and len(batch.tokens) == 1
            if goes_on and not self._choice:
                self._choice = _Choice(batch.tokens[0], self._recorder.now())
            self._begin_step(
                batch.seq_id, batch.position + len(batch.tokens), [] if goes_on else batch.tokens
            )
        elif self._choice and self._next:  # with no token yet the host is running ahead, within this step
            self._begin_step(batch.seq_id, self._next[1] + 1, [])

    def sample(self, choose: Callable[[torch.Tensor], int], logits: torch.Tensor) -> int:
        with self.model.device.span("sample", "sample"):
            token = choose(logits)
        if (
            not self._choice
        ):  # the candidates are found later, and by then the caller may have changed the logits
            self._choice = _Choice(token, self._recorder.now(), torch.from_numpy(logits.numpy().copy()))
        return token

    def wait(self, read: Callable[[], int], position: int) -> int:
        if self._choice and self._next:
            self._begin_step(self._next[0], position, [])
        self._choice = _Choice(token := read(), self._recorder.now())
        return token

    def finish(self) -> None:
        self._end_step(is_last=True)
        self._recorder.emit(Stopped(self._recorder.now(), "stopped"))
        self._next = None
        if current_trace.get() is self:
            current_trace.set(None)
        self._open.close()
        if self._writer.problem:
            logging.getLogger(__name__).warning(
                "streamscope: %s: %s", self._writer.path, self._writer.problem
            )

    def _begin_step(self, seq_id: int, position: int, prompt: list[int]) -> None:
        self._end_step(is_last=bool(prompt))
        if prompt:
            self._recorder.emit(Asked(self._recorder.now(), self._vocabulary.decode(prompt)))
            self._text = TextStream(self._vocabulary, prompt)
        self._recorder.emit(StepBegan(self._recorder.now(), position, len(prompt)))
        self._next, self._choice = (seq_id, position), None

    def _end_step(self, *, is_last: bool) -> None:
        if self._next:
            token, time, logits = self._choice or _Choice(None, self._recorder.now())
            text = ("" if token is None else self._text.push(token)) + (
                self._text.finish() if is_last else ""
            )
            self._recorder.emit(partial(describe_token, self._vocabulary, time, token, text, logits))
