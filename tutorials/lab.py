"""What the lessons' scripts share: their options, a model, and runs that are recorded."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from streamscope.analysis.breakdown import Breakdown, breakdown
from streamscope.analysis.requests import ServingFigures, serving_figures
from streamscope.analysis.runs import runs
from streamscope.analysis.steps import step
from streamscope.common.defaults import DEFAULT_CONTEXT, DEFAULT_MODEL, DEFAULT_PROMPT
from streamscope.common.switches import Switches
from streamscope.common.traffic import TRAFFIC
from streamscope.common.units import duration
from streamscope.kernels.bandwidth import read_bandwidth
from streamscope.llama.chat import Chat
from streamscope.llama.context import Context
from streamscope.llama.loading.loader import load_checkpoint, locate
from streamscope.llama.model import Model
from streamscope.llama.text.tokenizer import Tokenizer
from streamscope.llama.trace import describe_run
from streamscope.runtime.devices import open_device
from streamscope.serving.engine import Engine
from streamscope.serving.service import Service
from streamscope.tracing import records
from streamscope.tracing.file import RecordingWriter
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.recording import Recording
from streamscope.tracing.tracer import Tracer


@dataclass(frozen=True)
class Result:
    """One recorded run, and the figures that the lessons print. Times are in nanoseconds."""

    recording: Recording

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.recording.tokens)

    @cached_property
    def typical(self) -> Breakdown:
        """The token with the median time, which one disturbance cannot move as it would a mean."""
        run = next(each for each in runs(self.recording) if not each[0].is_partial).after_prompt
        steps = sorted(
            (step(self.recording, number) for number in run.numbers), key=lambda s: s.end - s.begin
        )
        return breakdown(steps[len(steps) // 2])

    @property
    def token_time(self) -> int:
        return self.typical.duration

    @property
    def idle_time(self) -> int:
        return self.typical.duration - self.typical.busy

    @cached_property
    def served(self) -> ServingFigures:
        return serving_figures(self.recording, self.recording.steps[0].time, self.recording.horizon)

    @property
    def answers(self) -> list[str]:
        return [log.text_at(self.recording.horizon) for log in self.recording.requests.values()]

    def time_in(self, call: str) -> int:
        """With the calls inside it."""
        return sum(time for path, time in self.typical.calls.items() if call in path)


def lesson_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--trace", nargs=2, type=Path, metavar="FILE", help="save the first two runs")
    return parser.parse_args()


class Lab:
    """A lesson's device and model, as its command line asks for them."""

    def __init__(self, description: str | None, *, threads: int | None = None) -> None:
        self._options = lesson_options(description)
        self.traces: list[Path] = self._options.trace or []
        self.device = open_device(self._options.device, threads=threads)
        self._info: records.RunInfo | None = None

    @cached_property
    def model(self) -> Model:
        return load_checkpoint(locate(self._options.model), self.device)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(locate(self._options.model))

    def generate(self, prompt: str = DEFAULT_PROMPT, n_tokens: int = 24, **switches: Any) -> Result:
        """What `streamscope generate` does with these switches."""
        with self.recording() as result:
            ctx = Context(self.model, _switches=Switches(**switches))
            list(Chat(ctx, self.tokenizer, frozenset(), n_tokens).ask(prompt))
        return result

    def serve(self, traffic: str, model: Model | None = None, **switches: Any) -> Result:
        """What `streamscope serve --traffic` does with these switches."""
        with self.recording() as result:
            engine = Engine(model or self.model, **switches)
            Service(engine, self.tokenizer, DEFAULT_CONTEXT).run_traffic(TRAFFIC[traffic].visits)
            self.device.tracer.emit(records.Stopped(self.device.tracer.now(), "stopped"))
        return result

    @contextmanager
    def recording(self, *, with_model: bool = True) -> Iterator[Result]:
        """Records the streams that are made inside this block. The result is whole once the block is left."""
        model = self.model if with_model else None
        name = self._options.model if with_model else "no model"
        self._info = self._info or describe_run(name, self.device, model, read_bandwidth(self.device))
        made: list[records.Record] = [self._info]
        result = Result(Recording())
        try:
            with Recorder(made.extend) as recorder:
                self.device.trace(recorder)
                yield result
        finally:
            self.device.trace(Tracer())
        result.recording.extend(made)
        if self.traces:
            with RecordingWriter(self.traces.pop(0)) as writer:
                writer.add(made)
            if writer.problem:
                raise OSError(f"{writer.path}: {writer.problem}")

    def follow(self, loop: Callable[..., Iterator[int | None]], n_steps: int, *arguments: object) -> None:
        """Run a loop of the lesson's own, which yields once a turn: a token, or None."""
        tracer, steps = self.device.tracer, loop(*arguments)
        tracer.emit(records.Switched(tracer.now(), {"loop": loop.__name__}, self.device.describe()))
        tracer.follow(loop)
        for position in range(1, n_steps + 1):
            tracer.emit(records.StepBegan(tracer.now(), position))
            token = next(steps)
            text = "" if token is None else self.tokenizer.decode([token])
            tracer.emit(records.Token(tracer.now(), token, text, []))
        tracer.emit(records.Stopped(tracer.now(), "length"))


def table(*given: tuple[str | float, ...]) -> None:
    """A number is a time."""
    rows = [[cell if isinstance(cell, str) else duration(cell) for cell in row] for row in given]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        figures = "".join(cell.rjust(width + 4) for cell, width in zip(cells, widths[1:], strict=True))
        print(f"   {name.ljust(widths[0])}{figures}")
    print()
