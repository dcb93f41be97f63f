"""Tunes this machine's entry of the tile table, one size at a time, on models with random weights.

A candidate counts only if it gives the same logits, and on a GPU only if it keeps to what the tests demand.
"""

import argparse
import ast
import inspect
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from timing import quick_model

from streamscope.benchmarks.engines import seconds
from streamscope.cli.survey import compile_all, config_of, survey
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.kernels.tiles import TILES, MatmulTile, Tiles
from streamscope.llama.context import Context
from streamscope.llama.loading.presets import PRESETS
from streamscope.llama.model import Model
from streamscope.runtime.cuda.device import CudaDevice
from streamscope.runtime.cuda.targets import FIRST_SUPPORTED, TARGETS
from streamscope.runtime.devices import open_device


class Load(NamedTuple):
    depth: int
    n_tokens: int
    n_batches: int
    weights: str = "auto"


DECODE, DEEP, PROMPT = Load(16, 1, 8), Load(2048, 1, 8), Load(0, 512, 1)
SHORT_PROMPT, QUANTIZED_DECODE = Load(0, 20, 4), Load(16, 1, 8, "int4")

# For each size: the work that it matters to, and the candidates on each kind of device.
SWEEP: dict[str, tuple[Load, dict[str, list[Any]]]] = {
    "matvec": (DECODE, {
        "cuda": [(1, 1024), (1, 2048), (2, 1024), (2, 2048), (4, 512), (4, 1024), (8, 512)],
        "cpu": [(2, 32), (2, 64), (4, 32), (4, 64), (8, 32)],
    }),
    "matvec_warps": (DECODE, {"cuda": [2, 4, 8]}),
    "matmul": (PROMPT, {
        "cuda": [(64, 64, 32), (64, 64, 64), (64, 128, 64), (128, 64, 32), (128, 64, 64), (128, 128, 64)],
        "cpu": [(64, 64, 64), (64, 64, 32), (128, 64, 64), (64, 128, 64)],
    }),
    "matmul.warps": (PROMPT, {"cuda": [4, 8]}),
    "matmul.stages": (PROMPT, {"cuda": [2, 3, 4, 5]}),
    "quantized_matvec": (QUANTIZED_DECODE, {
        "cuda": [(4, 1024), (8, 512), (8, 1024), (16, 256), (16, 512)],
        "cpu": [(32, 32), (64, 32), (64, 64), (128, 32)],
    }),
    "quantized_matvec_warps": (QUANTIZED_DECODE, {"cuda": [4, 8]}),
    "short_matmul": (SHORT_PROMPT, {
        "cuda": [(16, 16, 128), (16, 32, 64), (16, 64, 64), (32, 32, 64)],
        "cpu": [(32, 64, 64), (64, 32, 64), (64, 64, 64)],
    }),
    "short_matmul.warps": (SHORT_PROMPT, {"cuda": [4, 8]}),
    "short_matmul.stages": (SHORT_PROMPT, {"cuda": [2, 3, 4, 5]}),
    "attention_queries": (PROMPT, {"cuda": [32, 64, 128], "cpu": [16, 32, 64]}),
    "attention_warps": (PROMPT, {"cuda": [4, 8]}),
    "attention_stages": (PROMPT, {"cuda": [1, 2, 3]}),
    "attention_keys": (DEEP, {"cuda": [32, 64], "cpu": [32, 64, 128]}),
    "attention_splits": (DEEP, {"cuda": [8, 16, 32, 64], "cpu": [2, 4, 8]}),
    "elementwise": (PROMPT, {"cuda": [512, 1024, 2048], "cpu": [256, 512, 1024]}),
}  # fmt: skip

_MOST_LAYERS = 8  # their weights already overflow every cache
_LARGEST_DIFFERENCE = 0.05  # between logits; 16-bit sums in another order give about a fifth of this
_LEAST_GAIN = 0.02  # anything less is noise


class Trial:
    """One model with one set of tiles, plain and fused."""

    def __init__(self, model: Model, tiles: Tiles, load: Load) -> None:
        self._architecture, self.tiles, self._load = model.device.architecture, tiles, load
        TILES[self._architecture] = tiles
        model = model.quantized_as(load.weights)  # only now, since the tiles decide how the weights lie
        n_ctx = load.depth + load.n_tokens * load.n_batches
        self._tokens = [i % model.config.vocab_size for i in range(n_ctx)]
        self._contexts = [Context(model, n_ctx=n_ctx, launch="graph", fuse=fuse) for fuse in (False, True)]
        for ctx in self._contexts if load.depth else []:
            ctx.decode(self._tokens[: load.depth])
        self.logits = torch.cat([self._run(ctx) for ctx in self._contexts])

    def seconds(self) -> float:
        TILES[self._architecture] = self.tiles
        return geometric_mean(seconds(partial(self._run, ctx)) for ctx in self._contexts)

    def _run(self, ctx: Context) -> torch.Tensor:
        ctx.rewind(self._load.depth)
        for _ in range(self._load.n_batches):
            ctx.decode(self._tokens[: self._load.n_tokens])
        return ctx.get_logits_ith(-1)


def _objections_of_the_compiler(model: Model, tiles: Tiles, load: Load) -> Iterator[str]:
    if not isinstance(device := model.device, CudaDevice):
        return
    TILES[device.architecture] = tiles
    variants = survey(model.config, device.capability, quantization=load.weights)
    compile_all(variants, device.capability, lambda *_: None)
    for variant in variants:
        assert variant.compiled
        resources = variant.compiled.resources()
        if resources.spills and device.capability >= FIRST_SUPPORTED:
            yield f"{variant.name} spills"
        if resources.shared > TARGETS.get(device.capability, TARGETS[min(TARGETS)]).shared_limit:
            yield f"{variant.name} needs more shared memory than this card has"


def _speedup(models: list[Model], present: list[Trial], tiles: Tiles, load: Load, rounds: int) -> float | str:
    """How many times as fast these tiles are as the present ones, or why they will not do."""
    ratios = []
    for model, old in zip(models, present, strict=True):
        known = set(_objections_of_the_compiler(model, old.tiles, load))  # not the candidate's fault
        if objections := set(_objections_of_the_compiler(model, tiles, load)) - known:
            return min(objections)
        new = Trial(model, tiles, load)
        if not (new.logits - old.logits).norm() <= _LARGEST_DIFFERENCE * old.logits.norm():
            return "WRONG LOGITS"
        ratios.append(median(old.seconds() / new.seconds() for _ in range(rounds)))
    return geometric_mean(ratios)


def changed(tiles: Tiles, name: str, value: Any) -> Tiles:
    """`name` is a field, or a part of one, as in matmul.warps."""
    field, _, part = name.partition(".")
    if isinstance(old := getattr(tiles, field), MatmulTile):
        value = old._replace(**({part: value} if part else dict(zip("mnk", value, strict=True))))
    return replace(tiles, **{field: value})


def tune(models: list[Model], name: str, tiles: Tiles, rounds: int) -> Tiles:
    load, candidates = SWEEP[name]
    if models[0].device.kind not in candidates:
        return tiles
    present = [Trial(model, tiles, load) for model in models]
    best, best_speedup = tiles, 1 + _LEAST_GAIN
    print(f"{name}, against {attrgetter(name)(tiles)}")
    for value in candidates[models[0].device.kind]:
        if (candidate := changed(tiles, name, value)) == tiles:
            continue
        speedup = _speedup(models, present, candidate, load, rounds)
        print(f"  {value!s:16}{speedup if isinstance(speedup, str) else f'{speedup:.2f} ×'}", flush=True)
        if not isinstance(speedup, str) and speedup > best_speedup:
            best, best_speedup = candidate, speedup
    return best


def rewritten(source: str, architecture: str, field: str, value: object) -> str:
    """The table's source with one field of one entry set. Its comment goes, since that spoke of the old."""
    table = next(node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Dict))
    entries = {ast.literal_eval(key): each for key, each in zip(table.keys, table.values, strict=True) if key}
    entry, lines = entries.get(architecture), source.splitlines(keepends=True)
    if not isinstance(entry, ast.Call):
        raise SystemExit(f"kernels/tiles.py has no entry for {architecture}: add one, and run this again")
    new = f"        {field}={value!r},\n"
    if entry.end_lineno == entry.lineno:  # it becomes a line for each argument
        kept = [*entry.args, *(keyword for keyword in entry.keywords if keyword.arg != field)]
        arguments = "".join(f"        {ast.unparse(each)},\n" for each in kept)
        lines[entry.lineno - 1] = f'    "{architecture}": replace(\n{arguments}{new}    ),\n'
    elif old := next((keyword for keyword in entry.keywords if keyword.arg == field), None):
        lines[old.lineno - 1 : old.end_lineno] = [new]
    elif entry.end_lineno:
        lines.insert(entry.end_lineno - 1, new)
    return "".join(lines)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--model", action="append", help="a built-in shape or a folder; repeatable")
    parser.add_argument("--only", nargs="+", choices=SWEEP, default=list(SWEEP), metavar="SIZE")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--write", action="store_true", help="put each winner into kernels/tiles.py")
    arguments = parser.parse_args(argv)

    device = open_device(arguments.device)
    names = arguments.model or (list(PRESETS)[1:] if device.kind == "cuda" else [DEFAULT_MODEL])
    configs = [config_of(name, lambda *_: None) for name in names]
    models = [quick_model(replace(c, n_layers=min(c.n_layers, _MOST_LAYERS)), device) for c in configs]
    tiles, table = models[0].tiles, Path(inspect.getfile(Tiles))
    for name in arguments.only:
        before, tiles = tiles, tune(models, name, tiles, arguments.rounds)
        if arguments.write and tiles != before:  # at once, so that a run that is cut off keeps its gains
            field = name.partition(".")[0]
            table.write_text(rewritten(table.read_text(), device.architecture, field, getattr(tiles, field)))
    print(f"Best on {device.describe()}: {tiles}")


if __name__ == "__main__":
    main(sys.argv[1:])
