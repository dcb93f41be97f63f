"""Runs every engine in many short, shuffled turns, so that a busy moment falls on all of them alike."""

import importlib
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from msgspec.structs import asdict

from streamscope.benchmarks.counterparts import matmul_meter, pairs
from streamscope.benchmarks.engines import Engine, Peer, Workload, our_engines, seconds
from streamscope.benchmarks.serving import Server, our_servers, serving_cases
from streamscope.kernels.bandwidth import bandwidth_meter
from streamscope.llama.context import Context
from streamscope.llama.kv_cache import cache_bytes
from streamscope.llama.loading.hub import Progress
from streamscope.llama.loading.memory import weight_bytes
from streamscope.llama.model import Model
from streamscope.llama.trace import describe_run
from streamscope.llama.weights import EMBEDDING, expected_tensors

_PEERS = {"transformers": "peer_transformers", "llama.cpp": "peer_llama_cpp"}
_SHALLOW, _DEEP, _GENERATED = 16, 2048, 8
_PROMPTS = (512, 20, 4)
_FEWEST_ROUNDS, _ENOUGH_S = 5, 20  # a slow engine leaves a race once it has had both
_CEILING = "ceiling"
_REST_S = 0.05  # for the last engine's threads to stop spinning
_LARGEST_DISAGREEMENT = 0.2  # rounding in 16 bits gives about a tenth of this

Runs = Mapping[str, Callable[[], float]]  # each gives its seconds
Speeds = dict[str, list[float]]  # one for each round
Race = Callable[[str, Runs, int], Speeds]


class _Contest(NamedTuple):
    ours: list[Engine]
    peers: list[Peer]
    work: Workload
    race: Race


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


def measure(
    name: str,
    model: Model,
    formats: Sequence[str],
    parts: Sequence[str],
    threads: int,
    n_rounds: int,
    progress: Progress,
    on_case: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    """`formats` are values of the `weights` switch. `on_case` gets each case as soon as it is measured."""
    torch.set_num_threads(threads)
    work, race = _workload(model), partial(_race, n_rounds, progress)
    memory, arithmetic = _Ceiling(bandwidth_meter(model.device)), _Ceiling(matmul_meter(model))
    cases, serving, absent = [], [], dict[str, str]()
    for weights in formats if {"single", "serving"}.intersection(parts) else ():
        peers = _peers(quantized := model.quantized_as(weights), work, threads, progress, absent)
        if "single" in parts:
            progress("Filling the caches", None)
            for case in _cases(
                _Contest(our_engines(quantized, work), peers, work, race), quantized, memory, arithmetic
            ):
                cases.append(case)
                on_case(case)
        if "serving" in parts:
            for case in serving_cases(quantized, partial(_servers, quantized, peers), n_rounds, progress):
                serving.append(case)
                on_case(case)
        del peers, quantized
    info = describe_run(name, model.device, model, memory.usual())
    return {
        "run": asdict(info) | {"threads": threads, "rounds": n_rounds},
        "ceilings": {"read_gb_s": memory.usual(), "matmul_gflop_s": arithmetic.usual()},
        "absent_peers": absent,
        "cases": cases,
        "serving": serving,
        "new_shape_ms": _new_shape_ms(model, work),
        "kernels": list(_kernels(race, work, model)) if model.quantization == "auto" and cases else [],
    }


def _servers(model: Model, peers: list[Peer], at_once: int) -> list[Server]:
    return our_servers(model, at_once) + [server for each in peers for server in each.servers(at_once)]


def _cases(
    contest: _Contest, model: Model, memory: _Ceiling, arithmetic: _Ceiling
) -> Iterator[dict[str, Any]]:
    yield from (_decoding(contest, model, depth, memory) for depth in contest.work.depths)
    yield from (_prompt(contest, model, n_tokens, memory, arithmetic) for n_tokens in contest.work.prompts)


def _workload(model: Model) -> Workload:
    chance = random.Random(0)
    tokens = [chance.randrange(model.config.vocab_size) for _ in range(_DEEP + 1)]
    limit = model.config.window - _GENERATED - 2 if model.config.window else _DEEP
    prompts = tuple(min(n_tokens, limit) for n_tokens in _PROMPTS)
    return Workload(tokens, prompts, (_SHALLOW, min(_DEEP, limit)), _GENERATED)


def _bytes_of_weights(model: Model) -> int:
    """Of the embedding table a token reads only its own row."""
    sizes = weight_bytes(model.config, model.dtype, model.quantization)
    return sum(sizes.values()) - (0 if model.config.tied_embeddings else sizes[EMBEDDING])


def _title(case: str, model: Model) -> str:
    return case if model.quantization == "auto" else f"{case}, {model.quantization}"


def _decoding(contest: _Contest, model: Model, depth: int, memory: _Ceiling) -> dict[str, Any]:
    title = _title("decode" if depth == _SHALLOW else f"decode at depth {depth:,}", model)
    runs = {engine.name: partial(engine.decode, depth) for engine in [*contest.ours, *contest.peers]}
    n_bytes = _bytes_of_weights(model) + cache_bytes(model.config, depth, model.dtype)
    speeds = contest.race(title, memory.runs(n_bytes * _GENERATED) | runs, _GENERATED)
    return _case(title, model, speeds, contest.ours)


def _prompt(
    contest: _Contest, model: Model, n_tokens: int, memory: _Ceiling, arithmetic: _Ceiling
) -> dict[str, Any]:
    c, title, tokens = model.config, _title(f"{n_tokens}-token prompt", model), contest.work.tokens[:n_tokens]
    ours = contest.ours[:2]  # plain and fused: no other switch matters to a prompt
    runs = {
        engine.name: partial(seconds, partial(engine.logits, tokens)) for engine in [*ours, *contest.peers]
    }
    in_layers = sum(math.prod(shape) for name, shape in expected_tensors(c).items() if ".layers." in name)
    flops = 2 * (in_layers + c.n_layers * c.n_heads * c.head_dim * n_tokens) * n_tokens
    # A short prompt is limited by reading the weights, as a single token is.
    n_bytes, gb_s, gflop_s = _bytes_of_weights(model), memory.usual(), arithmetic.usual()
    reads_longer = gb_s and gflop_s and n_bytes / gb_s > flops / gflop_s
    ceiling = memory.runs(n_bytes) if reads_longer else arithmetic.runs(flops)
    return _case(title, model, contest.race(title, ceiling | runs, n_tokens), ours)


def _new_shape_ms(model: Model, work: Workload) -> float:
    """The host's processor time for a batch of a new length, beyond that for the same batch again."""
    ctx, lengths = Context(model, n_ctx=_SHALLOW), range(2, _SHALLOW)

    def host_ms(n_tokens: int) -> float:
        ctx.reset()
        begin = time.thread_time()
        ctx.decode(work.tokens[:n_tokens])
        taken = time.thread_time() - begin
        ctx.synchronize()
        return 1e3 * taken

    return median(host_ms(n_tokens) - host_ms(n_tokens) for n_tokens in lengths)


def _kernels(race: Race, work: Workload, model: Model) -> Iterator[dict[str, Any]]:
    for n_tokens, depth in [(1, work.depths[-1]), (work.prompts[0], 0)]:
        for pair in pairs(model, n_tokens, depth):
            speeds = race(pair.name, {"ours": pair.ours, "torch": pair.torch}, pair.n_launches)
            times = {f"{side}_us": 1e6 / median(each) for side, each in speeds.items()}
            yield {"name": pair.name, "tokens": n_tokens, **times, "ratio": _ratio(*speeds.values())}


def _peers(
    model: Model, work: Workload, threads: int, progress: Progress, absent: dict[str, str]
) -> list[Peer]:
    """Those that are installed and compute the same thing. `absent` gets why each other is left out."""
    with Context(model, n_ctx=_SHALLOW) as ctx:
        ctx.decode(work.tokens[:_SHALLOW])
        found, expected = list[Peer](), ctx.get_logits_ith(-1)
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
    return found


def _race(n_rounds: int, progress: Progress, title: str, runs: Runs, amount: int) -> Speeds:
    """The first round only warms up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for i in range(n_rounds + 1):
        progress(f"Timing {title}", i / (n_rounds + 1))
        for name in random.sample(list(runs), len(runs)):
            if i <= _FEWEST_ROUNDS or sum(times[name]) < _ENOUGH_S:
                time.sleep(_REST_S)
                times[name].append(runs[name]())
    return {name: [amount / each for each in taken[1:]] for name, taken in times.items()}


def _ratio(ours: list[float], theirs: list[float]) -> float:
    return median(a / b for a, b in zip(ours, theirs, strict=False))


def _case(title: str, model: Model, speeds: Speeds, ours: list[Engine]) -> dict[str, Any]:
    ceiling = speeds.pop(_CEILING, None)
    our_best = max((speeds[engine.name] for engine in ours), key=median)
    engines = [
        {
            "name": name,
            "tok_s": median(each),
            "lowest": min(each),
            "highest": max(each),
            "our_default_over_this": _ratio(speeds[ours[0].name], each),
            "our_best_over_this": _ratio(our_best, each),
            "share_of_ceiling": _ratio(each, ceiling) if ceiling else None,
        }
        for name, each in speeds.items()
    ]
    return {"name": title, "weights": model.quantization, "engines": engines}
