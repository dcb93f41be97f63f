"""Runs every engine in turn, round after round, so that a busy moment falls on all of them alike."""

import importlib
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any

import torch

from streamscope.cli.benchmark.counterparts import matmul_ceiling, pairs, seconds
from streamscope.cli.benchmark.engines import Engine, Workload, our_engines
from streamscope.cli.benchmark.tensors import checkpoint_tensors
from streamscope.llama.hub import Progress
from streamscope.llama.model import Model
from streamscope.llama.run_info import describe_run
from streamscope.llama.weights import EMBEDDING

_PEERS = {"transformers": "peer_transformers", "llama.cpp": "peer_llama_cpp"}
_SHALLOW, _DEEP, _PROMPT, _GENERATED = 16, 2048, 512, 24
_REST_S = 0.05  # for the last engine's threads to stop spinning
_LARGEST_DISAGREEMENT = 0.2  # rounding in 16 bits gives about a tenth of this


def measure(name: str, model: Model, threads: int, n_rounds: int, progress: Progress) -> dict[str, Any]:
    limit, chance = (model.config.window or 1 << 30) - _GENERATED - 1, random.Random(0)
    tokens = [chance.randrange(model.config.vocab_size) for _ in range(_DEEP + 1)]
    work = Workload(tokens, min(_PROMPT, limit), (_SHALLOW, min(_DEEP, limit)), _GENERATED)
    progress("Measuring the ceilings", None)
    info, ceiling = describe_run(name, model.device, model), matmul_ceiling(model)
    progress("Filling the caches", None)
    ours = our_engines(model, work)
    peers, absent = _peers(model, work, threads, ours[0], progress)

    weights = sum(t.numel() for key, t in checkpoint_tensors(model) if key != EMBEDDING)
    c = model.config
    cache = 2 * c.n_layers * c.n_kv_heads * c.head_dim
    cases = []
    for depth in work.depths:
        speeds = _speeds(
            {e.name: partial(e.decode, depth) for e in ours + peers},
            _GENERATED,
            n_rounds,
            progress,
            f"Decoding at depth {depth}",
        )
        gigabytes = (weights + cache * depth) * model.dtype.itemsize / 1e9
        title = "decode" if depth == _SHALLOW else f"decode at depth {depth:,}"
        cases.append(_case(title, speeds, len(ours), gigabytes / info.bandwidth if info.bandwidth else None))
    runs = {
        e.name: partial(seconds, partial(e.logits, tokens[: work.n_prompt]))
        for e in [ours[0], ours[-1], *peers]
    }
    gigaflops = (
        2
        * (weights - c.vocab_size * c.hidden_size + c.n_layers * c.n_heads * c.head_dim * work.n_prompt)
        / 1e9
    )
    cases.append(
        _case(
            f"{work.n_prompt}-token prompt",
            _speeds(runs, work.n_prompt, n_rounds, progress, "The prompt"),
            2,
            gigaflops / ceiling,
        )
    )

    kernels = []
    for n_tokens, depth in [(1, work.depths[-1]), (work.n_prompt, 0)]:
        for pair in pairs(model, n_tokens, depth):
            speeds = _speeds(
                {"ours": pair.ours, "torch": pair.torch}, pair.n_launches, n_rounds, progress, pair.name
            )
            times = {f"{side}_us": 1e6 / median(each) for side, each in speeds.items()}
            kernels.append(
                {"name": pair.name, "tokens": n_tokens, **times, "ratio": _ratio(*speeds.values())}
            )
    return {
        "run": vars(info) | {"threads": threads, "rounds": n_rounds},
        "ceilings": {"read_gb_s": info.bandwidth, "matmul_gflop_s": ceiling},
        "absent_peers": absent,
        "cases": cases,
        "kernels": kernels,
    }


def _peers(
    model: Model, work: Workload, threads: int, ours: Engine, progress: Progress
) -> tuple[list[Engine], dict[str, str]]:
    """Those that are installed and compute the same thing; and why each of the others is left out."""
    torch.set_num_threads(threads)
    found: list[Engine] = []
    absent, expected = {}, ours.logits(work.tokens[:_SHALLOW])
    for name, module in _PEERS.items():
        progress(f"Preparing {name}", None)
        try:
            engines = importlib.import_module(f"streamscope.cli.benchmark.{module}").engines(
                model, work, threads
            )
            for engine in engines:
                error = float((engine.logits(work.tokens[:_SHALLOW]) - expected).norm() / expected.norm())
                if not error <= _LARGEST_DISAGREEMENT:
                    raise RuntimeError(f"its logits differ from ours by {error:.0%}")
                engine.decode(_SHALLOW)
                found.append(engine)
        except (ImportError, RuntimeError) as error:
            absent[name] = str(error).partition("\n")[0]
    return found, absent


def _speeds(
    runs: Mapping[str, Callable[[], float]], amount: int, n_rounds: int, progress: Progress, text: str
) -> dict[str, list[float]]:
    """The first round only warms up."""
    speeds: dict[str, list[float]] = defaultdict(list)
    for i in range(n_rounds + 1):
        progress(text, i / (n_rounds + 1))
        for name, run in runs.items():
            time.sleep(_REST_S)
            speeds[name].append(amount / run())
    return {name: each[1:] for name, each in speeds.items()}


def _ratio(ours: list[float], theirs: list[float]) -> float:
    return median(a / b for a, b in zip(ours, theirs, strict=True))


def _case(
    title: str, speeds: dict[str, list[float]], n_ours: int, share_per_token_s: float | None
) -> dict[str, Any]:
    best = max(list(speeds.values())[:n_ours], key=median)
    return {
        "name": title,
        "engines": [
            {"name": name, "tok_s": median(each), "lowest": min(each), "highest": max(each)}
            | {
                "our_best_over_this": _ratio(best, each),
                "share_of_ceiling": share_per_token_s and median(each) * share_per_token_s,
            }
            for name, each in speeds.items()
        ],
    }
