"""Many clients at once. Each sends a request, takes its answer as it comes, and then sends the next."""

import random
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple, Protocol

from streamscope.common.switches import EngineSwitches, flags
from streamscope.llama.loading.hub import Progress
from streamscope.llama.model import Model
from streamscope.serving.engine import Engine

AT_ONCE = (1, 4, 16, 64)
LONGEST = 160  # a prompt with its answer
_PROMPT, _ANSWER = (16, 96), (16, 64)  # lengths
_MOST_ROUNDS, _ENOUGH_S = 5, 20  # an engine leaves the race once it has had either


class Server(Protocol):
    name: str

    def add(self, prompt: list[int], max_tokens: int) -> Hashable:
        """Greedy, and with no stop ids."""

    def step(self) -> Iterable[Hashable]:
        """The requests that got a token."""


class _Turn(NamedTuple):
    tok_s: float
    first_token_ms: float
    between_tokens_ms: float


def our_servers(model: Model, at_once: int) -> list[Server]:
    return [_Ours(model, at_once, overlap=overlap) for overlap in (True, False)]


class _Ours:
    def __init__(self, model: Model, at_once: int, *, overlap: bool) -> None:
        self.name = f"streamscope {flags(vars(EngineSwitches(overlap=overlap)))}".strip()
        engine = Engine(model, max_requests=at_once, cache_tokens=(at_once + 1) * LONGEST, overlap=overlap)
        self.add, self.step = engine.add, engine.step


def serving_cases(
    model: Model, servers_for: Callable[[int], Sequence[Server]], n_rounds: int, progress: Progress
) -> Iterator[dict[str, Any]]:
    """The first server is our default."""
    for at_once in AT_ONCE:
        servers, n_requests = list(servers_for(at_once)), max(4, 2 * at_once)
        turns, spent = {each: list[_Turn]() for each in servers}, dict.fromkeys(servers, 0.0)
        for server in servers:
            _serve(server, [([1, 2], 2)], at_once)  # to warm up
        for i in range(n := min(n_rounds, _MOST_ROUNDS)):
            progress(f"Timing {at_once} at once", i / n)
            requests = _requests(model, n_requests, seed=i)  # new ones, or a prefix cache would have them
            for server in random.sample(servers, len(servers)):
                if spent[server] < _ENOUGH_S:
                    turns[server].append(_serve(server, requests, at_once))
                    spent[server] += sum(length for _, length in requests) / turns[server][-1].tok_s
        engines = [
            {
                "name": server.name,
                **_Turn(*map(median, zip(*its, strict=True)))._asdict(),
                "our_default_over_this": median(
                    a.tok_s / b.tok_s for a, b in zip(turns[servers[0]], its, strict=False)
                ),
            }
            for server, its in turns.items()
        ]
        yield {"at_once": at_once, "weights": model.quantization, "engines": engines}


def _requests(model: Model, n: int, seed: int) -> list[tuple[list[int], int]]:
    chance, half = random.Random(f"{n} {seed}"), model.config.usable_context(2 * LONGEST) // 2
    lengths = [(min(half, chance.randint(*_PROMPT)), min(half, chance.randint(*_ANSWER))) for _ in range(n)]
    return [(chance.choices(range(model.config.vocab_size), k=a), b) for a, b in lengths]


def _serve(server: Server, requests: list[tuple[list[int], int]], at_once: int) -> _Turn:
    unsent, begin = requests[::-1], time.perf_counter()
    times, n_left = dict[Hashable, list[float]](), dict[Hashable, int]()
    while unsent or n_left:
        while unsent and len(n_left) < at_once:
            sent, (prompt, max_tokens) = time.perf_counter(), unsent.pop()
            request = server.add(prompt, max_tokens)
            times[request], n_left[request] = [sent], max_tokens
        for request in server.step():
            times[request].append(time.perf_counter())
            n_left[request] -= 1
            if not n_left[request]:
                del n_left[request]
    tok_s = sum(length for _, length in requests) / (time.perf_counter() - begin)
    first = median(each[1] - each[0] for each in times.values())
    between = median(later - earlier for each in times.values() for earlier, later in pairwise(each[1:]))
    return _Turn(tok_s, 1e3 * first, 1e3 * between)
