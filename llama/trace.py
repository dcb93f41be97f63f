"""What a recording says about a model and its tokens, and the file that `trace=` asks for."""

import copy
import os
import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

import torch
import triton

from streamscope.common.paths import short_path, shorten_own_paths
from streamscope.kernels.bandwidth import read_bandwidth
from streamscope.llama.errors import CheckpointError, DownloadError
from streamscope.llama.model import Model
from streamscope.llama.sampling import top_candidates
from streamscope.llama.text.tokenizer import IdsAsText, Tokenizer, Vocabulary
from streamscope.runtime.device import Device
from streamscope.tracing.file import RecordingWriter
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.records import (
    DRAFT_STREAM,
    Read,
    Record,
    RunInfo,
    Stopped,
    StreamOpened,
    Switched,
    Token,
)
from streamscope.tracing.tracer import Deferred, StreamLog, Times, Tracer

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


class DraftTracer(Tracer):
    """A draft's stream and calls go into the run's recording. Its switches and reads are not the run's."""

    def __init__(self, run: Tracer) -> None:
        self._run, self.is_recording = run, run.is_recording
        for name in ("now", "span", "begin_pass", "index_of", "launched", "close_stream"):
            setattr(self, name, getattr(run, name))

    def emit(self, record: Record | Deferred) -> None:
        if not isinstance(record, Switched | Read):
            self._run.emit(record)

    def open_stream(self, opened: StreamOpened, read_times: Callable[[], Times]) -> StreamLog | None:
        return self._run.open_stream(StreamOpened(DRAFT_STREAM, opened.kind, opened.device), read_times)
