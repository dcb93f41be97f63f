"""What tracing costs on `cpu`, how files and reports grow, and what a second stage gains."""

import copy
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np
from from_outside import long_recording
from timing import chat_for, speeds_in_turns

from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report
from streamscope.benchmarks.engines import seconds
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.common.switches import Switches
from streamscope.llama import Context, load
from streamscope.llama.model import Model
from streamscope.runtime.devices import open_device
from streamscope.tracing import wire
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.records import Record


class Cost(NamedTuple):
    """The share of its speed that a run keeps when it is traced."""

    kept: float
    quartiles: tuple[float, float]
    untraced: float  # tokens/s

    def __str__(self) -> str:
        low, high = self.quartiles
        quartiles = f"quartiles {low:.1%} to {high:.1%}"
        return f"traced, it keeps {self.kept:.1%} ({quartiles}) of {self.untraced:.1f} tokens/s"


def tracing_cost(
    model: Model, switches: Switches, n_tokens: int, n_rounds: int, limit_s: float = math.inf
) -> Cost:
    """The same generation with and without a recording to a file. `make gpu-check` measures it here too."""
    traced = replace(model, device=copy.copy(model.device))
    with tempfile.TemporaryFile(buffering=0) as file:

        def write(records: list[Record]) -> None:
            file.write(wire.encode(records))

        with Recorder(write, time_every=model.device.time_every) as recorder:
            traced.device.trace(recorder)
            chats = [chat_for(each, switches, n_tokens) for each in (model, traced)]
            rounds = speeds_in_turns(chats, n_rounds, limit_s)
    low, middle, high = np.quantile([with_it / without for without, with_it in rounds], [0.25, 0.5, 0.75])
    return Cost(middle, (low, high), median(without for without, _ in rounds))


def growth() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for n_tokens in (200, 2000):
            path, begin = long_recording(Path(folder), n_tokens), perf_counter()
            report(read_recording(path))
            print(
                f"{n_tokens} tokens: {path.stat().st_size / 1e6:.1f} MB, reported in "
                f"{perf_counter() - begin:.2f} s"
            )


def stages(model: Model) -> None:
    def prompt_time(ctx: Context) -> float:
        ctx.reset()
        return seconds(lambda: ctx.decode([5] * 1024), ctx.synchronize)

    def context(threads: int, stages: int) -> Context:
        return Context(replace(model, device=open_device("cpu", threads=threads)), n_ubatch=64, stages=stages)

    contexts = context(1, 1), context(1, 2), context(2, 1)
    rounds = [list(map(prompt_time, contexts)) for _ in range(5)]
    for name, i in [("two stages of one worker", 1), ("one stage of two workers", 2)]:
        print(
            f"1,024 tokens, {name}: {median(each[0] / each[i] for each in rounds):.2f} times one "
            "worker's speed"
        )


if __name__ == "__main__":
    default = load(DEFAULT_MODEL, "cpu")
    print(tracing_cost(default, Switches(), n_tokens=12, n_rounds=40))
    growth()
    stages(default)
