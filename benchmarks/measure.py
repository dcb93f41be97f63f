"""Runs every engine in turn, round after round, so that a busy moment falls on all of them alike."""

import importlib
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from msgspec.structs import asdict

from streamscope.benchmarks.counterparts import matmul_meter, pairs
from streamscope.benchmarks.engines import Engine, Workload, our_engines
from streamscope.benchmarks.tensors import checkpoint_tensors
from streamscope.benchmarks.timing import seconds
from streamscope.llama.kv_cache import cache_bytes
from streamscope.llama.loading.hub import Progress
from streamscope.llama.model import Model
from streamscope.llama.trace import describe_run
from streamscope.llama.weights import EMBEDDING
from streamscope.runtime.bandwidth import bandwidth_meter

_PEERS = {"transformers": "peer_transformers", "llama.cpp": "peer_llama_cpp"}
_SHALLOW, _DEEP, _PROMPT, _GENERATED = 16, 2048, 512, 24
_CEILING = "ceiling"
_REST_S = 0.05  # for the last engine's threads to stop spinning
_LARGEST_DISAGREEMENT = 0.2  # rounding in 16 bits gives about a tenth of this

Runs = Mapping[str, Callable[[], float]]  # each gives its seconds
Speeds = dict[str, list[float]]  # one for each round


class _Contest(NamedTuple):
    ours: list[Engine]
    peers: list[Engine]
    work: Workload
    race: Callable[[str, Runs, int], Speeds]


class _Ceiling:
    """It runs in each round like an engine, since a shared machine's ceilings come and go too."""

    def __init__(self, giga_per_s: Callable[[], float] | None) -> None:
        self._measure = giga_per_s
        self._readings: list[float] = []

    def runs(self, amount: int) -> dict[str, Callable[[], float]]:
        return {_CEILING: partial(self._seconds_for, amount)} if self._measure else {}

    def usual(self) -> float | None:
        return median(self._readings) if self._readings else None

    def _seconds_for(self, amount: int) -> float:
        assert self._measure
        self._readings.append(self._measure())
        return amount / 1e9 / self._readings[-1]


def measure(name: str, model: Model, threads: int, n_rounds: int, progress: Progress) -> dict[str, Any]:
    torch.set_num_threads(threads)
    work = _workload(model)
    progress("Filling the caches", None)
    ours = our_engines(model, work)
    peers, absent = _peers(model, work, threads, ours[0], progress)

    contest = _Contest(ours, peers, work, partial(_race, n_rounds, progress))
    memory, arithmetic = _Ceiling(bandwidth_meter(model.device)), _Ceiling(matmul_meter(model))
    cases = [_decoding(contest, model, depth, memory) for depth in work.depths]
    cases.append(_prompt(contest, model, arithmetic))
    info = describe_run(name, model.device, model, memory.usual())
    return {
        "run": asdict(info) | {"threads": threads, "rounds": n_rounds},
        "ceilings": {"read_gb_s": memory.usual(), "matmul_gflop_s": arithmetic.usual()},
        "absent_peers": absent,
        "cases": cases,
        "kernels": list(_kernels(contest, model)),
    }


def _workload(model: Model) -> Workload:
    chance = random.Random(0)
    tokens = [chance.randrange(model.config.vocab_size) for _ in range(_DEEP + 1)]
    limit = model.config.window - _GENERATED - 1 if model.config.window else _DEEP
    return Workload(tokens, min(_PROMPT, limit), (_SHALLOW, min(_DEEP, limit)), _GENERATED)


def _n_weights_read(model: Model) -> int:
    """Of the embedding table a token reads only its own row."""
    return sum(tensor.numel() for name, tensor in checkpoint_tensors(model) if name != EMBEDDING)


def _decoding(contest: _Contest, model: Model, depth: int, memory: _Ceiling) -> dict[str, Any]:
    title = "decode" if depth == _SHALLOW else f"decode at depth {depth:,}"
    runs = {engine.name: partial(engine.decode, depth) for engine in contest.ours + contest.peers}
    n_bytes = _n_weights_read(model) * model.dtype.itemsize + cache_bytes(model.config, depth, model.dtype)
    speeds = contest.race(title, memory.runs(n_bytes * _GENERATED) | runs, _GENERATED)
    return _case(title, speeds, contest.ours)


def _prompt(contest: _Contest, model: Model, arithmetic: _Ceiling) -> dict[str, Any]:
    c, n_tokens = model.config, contest.work.n_prompt
    title, tokens = f"{n_tokens}-token prompt", contest.work.tokens[:n_tokens]
    ours = [contest.ours[0], contest.ours[-1]]  # plain and fused: no other switch matters to a prompt
    runs = {engine.name: partial(seconds, partial(engine.logits, tokens)) for engine in ours + contest.peers}
    in_layers = _n_weights_read(model) - c.vocab_size * c.hidden_size
    in_attention = c.n_layers * c.n_heads * c.head_dim * n_tokens
    flops = 2 * (in_layers + in_attention) * n_tokens
    return _case(title, contest.race(title, arithmetic.runs(flops) | runs, n_tokens), ours)


def _kernels(contest: _Contest, model: Model) -> Iterator[dict[str, Any]]:
    for n_tokens, depth in [(1, contest.work.depths[-1]), (contest.work.n_prompt, 0)]:
        for pair in pairs(model, n_tokens, depth):
            speeds = contest.race(pair.name, {"ours": pair.ours, "torch": pair.torch}, pair.n_launches)
            times = {f"{side}_us": 1e6 / median(each) for side, each in speeds.items()}
            yield {"name": pair.name, "tokens": n_tokens, **times, "ratio": _ratio(*speeds.values())}


def _peers(
    model: Model, work: Workload, threads: int, ours: Engine, progress: Progress
) -> tuple[list[Engine], dict[str, str]]:
    """Those that are installed and compute the same thing; and why each of the others is left out."""
    found: list[Engine] = []
    absent, expected = {}, ours.logits(work.tokens[:_SHALLOW])
    for name, module in _PEERS.items():
        progress(f"Preparing {name}", None)
        try:
            peer = importlib.import_module(f"streamscope.benchmarks.{module}")
            for engine in peer.engines(model, work, threads):
                error = float((engine.logits(work.tokens[:_SHALLOW]) - expected).norm() / expected.norm())
                if not error <= _LARGEST_DISAGREEMENT:
                    raise RuntimeError(f"its logits differ from ours by {error:.0%}")
                engine.decode(_SHALLOW)
                found.append(engine)
        except (ImportError, RuntimeError) as error:
            absent[name] = str(error).partition("\n")[0]
    return found, absent


def _race(n_rounds: int, progress: Progress, title: str, runs: Runs, amount: int) -> Speeds:
    """The first round only warms up."""
    speeds: Speeds = defaultdict(list)
    for i in range(n_rounds + 1):
        progress(f"Timing {title}", i / (n_rounds + 1))
        for name, run in runs.items():
            time.sleep(_REST_S)
            speeds[name].append(amount / run())
    return {name: each[1:] for name, each in speeds.items()}


def _ratio(ours: list[float], theirs: list[float]) -> float:
    return median(a / b for a, b in zip(ours, theirs, strict=True))


def _case(title: str, speeds: Speeds, ours: list[Engine]) -> dict[str, Any]:
    ceiling = speeds.pop(_CEILING, None)
    our_best = max((speeds[engine.name] for engine in ours), key=median)
    engines = [
        {
            "name": name,
            "tok_s": median(each),
            "lowest": min(each),
            "highest": max(each),
            "our_best_over_this": _ratio(our_best, each),
            "share_of_ceiling": _ratio(each, ceiling) if ceiling else None,
        }
        for name, each in speeds.items()
    ]
    return {"name": title, "engines": engines}
