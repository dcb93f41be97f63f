"""The engine's loop on a made-up device. It checks every batch, and its clock is the same everywhere."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from statistics import fmean
from typing import NamedTuple

from streamscope.common.switches import EngineSwitches
from streamscope.serving.loops import overlapping
from streamscope.serving.request import Request
from streamscope.serving.scheduler import Batch, Scheduler
from streamscope.tutorials.checker.verdict import WrongAnswerError, require

MakeScheduler = Callable[[EngineSwitches], Scheduler]

# A step's time in ms: the roofline, and attention.
READING_THE_WEIGHTS, EACH_TOKEN, EACH_KEY = 6.0, 0.1, 0.0004
_STOP, _MOST_STEPS = 0, 100_000


class Client(NamedTuple):
    at_ms: float
    prompt: list[int]
    answer: list[int]  # that the model will give. A scheduler cannot know where it stops
    max_tokens: int
    leaves_after_ms: float | None = None


class Workload(NamedTuple):
    name: str
    switches: EngineSwitches
    clients: list[Client]


class Served(NamedTuple):
    tokens_per_s: float
    slowest_ms: float  # the mean time from arrival to the last token, of the slowest 5% of the requests


def workloads(seed: int) -> list[Workload]:
    chance = Random(seed)

    def below(n: int) -> int:
        return int(chance.random() * n)  # of Random's methods, only `random` is the same in every Python

    def text(least: int, most: int) -> list[int]:
        return [1 + below(999) for _ in range(least + below(most - least + 1))]

    def clients(n: int, gap_ms: int, prompt: Callable[[], list[int]], longest: int) -> list[Client]:
        answers = [[*text(4, longest), _STOP] for _ in range(n)]
        times = accumulate(below(2 * gap_ms) for _ in range(n))
        return [
            Client(at, prompt(), each, len(each) + below(9) - 2)
            for at, each in zip(times, answers, strict=True)
        ]

    systems = [text(300, 500) for _ in range(12)]
    return [
        Workload(
            "shared prompts",
            EngineSwitches(max_requests=32, cache_tokens=3072),
            clients(150, 12, lambda: systems[below(12)] + text(8, 40), 40),
        ),
        Workload(
            "short and long",
            EngineSwitches(max_requests=32, cache_tokens=4096),
            clients(150, 25, lambda: text(10, 60) if below(7) else text(1000, 2000), 60),
        ),
        Workload(
            "long answers",
            EngineSwitches(max_requests=32, cache_tokens=2048),
            clients(80, 40, lambda: text(20, 80), 250),
        ),
    ]


def hard_workload(seed: int) -> Workload:
    """It is not scored. Clients leave, prompts repeat, and the last request needs every block."""
    chance, clients = Random(seed), []
    for i in range(120):
        prompt = [
            token for _ in range(chance.randint(1, 4)) for token in chance.choice([[1] * 16, [2] * 16, [3]])
        ]
        leaves = chance.choice([None, None, 300 * chance.random()])
        clients.append(
            Client(30 * i, prompt, [*[1] * chance.randint(0, 70), _STOP], chance.randint(1, 70), leaves)
        )
    clients.append(Client(10**7, [4] * 190, [5, 6, _STOP], 3))
    return Workload(
        "clients that leave", EngineSwitches(max_requests=5, step_tokens=24, cache_tokens=192), clients
    )


def check_shape(batch: Batch, switches: EngineSwitches) -> None:
    """What the real kernels rely on. A batch that breaks it would make them write outside the cache."""
    require(
        isinstance(batch, Batch) and batch.chunks, f"`schedule` must give a Batch or None, not {batch!r:.60}."
    )
    n_requests, n_tokens = len(batch.chunks), sum(chunk.end - chunk.start for chunk in batch.chunks)
    require(n_requests <= switches.max_requests, f"A batch has {n_requests} requests: see max_requests.")
    require(len({chunk.request for chunk in batch.chunks}) == n_requests, "A request is in one batch twice.")
    budget = switches.step_tokens + (0 if switches.chunking else switches.cache_tokens)
    require(n_tokens <= budget, f"A batch has {n_tokens} tokens, and step_tokens is {switches.step_tokens}.")
    for request, start, end, table, samples in batch.chunks:
        who, has = f"Request {request.number}", request.n_tokens - samples
        require(
            0 <= start < end <= has, f"{who} gets the positions {start} to {end - 1}, and has {has} tokens."
        )
        require(
            len(table) * switches.block_size >= end, f"{who}'s table {table} is too short for {end} tokens."
        )
        require(len(table) <= switches.n_blocks, f"{who}'s table is longer than the whole cache.")
        for block in (min(table), max(table)):
            require(
                0 <= block < switches.n_blocks, f"{who}'s table names block {block}, which does not exist."
            )


@dataclass
class _Launched:
    batch: Batch
    ends_at_ms: float
    tokens: list[int]
    server: "SimulatedServer"

    def wait(self) -> list[int]:
        self.server.now_ms = max(self.server.now_ms, self.ends_at_ms)
        return self.tokens


class SimulatedServer:
    """A cell holds a number that stands for a token and all before it, as real keys do."""

    def __init__(self, make_scheduler: MakeScheduler, workload: Workload) -> None:
        self._switches, self._scheduler = workload.switches, make_scheduler(workload.switches)
        self._to_come, self.now_ms, self._free_at_ms = deque(workload.clients), 0.0, 0.0
        self._cells = [0] * self._switches.n_blocks * self._switches.block_size
        self._clients, self._keys = dict[Request, Client](), dict[Request, list[int]]()
        self._took_ms: dict[Request, float] = {}

    def run(self) -> Served:
        scheduler = self._scheduler
        steps = overlapping(scheduler.schedule, self._launch, scheduler.update)
        for _ in range(_MOST_STEPS):
            self._let_clients_come_and_go()
            had_queued = bool(scheduler.queued)
            for request in next(steps):
                self._note_if_ended(request)
            if not (had_queued or scheduler.queued):  # the device is idle
                if not self._to_come:
                    break
                self.now_ms = self._to_come[0].at_ms
        if stuck := next(iter(self._keys), None):
            raise WrongAnswerError(
                f"Request {stuck.number}, with {len(stuck.prompt)} tokens, never ends. Were blocks lost, "
                "does `admit` wait for more than will ever be free, or is it preempted again and again?"
            )
        require(
            not any(scheduler.blocks.ref_counts), "All requests have ended, and some ref_counts are not 0."
        )
        n_tokens, times = sum(len(each.answer) for each in self._clients), sorted(self._took_ms.values())
        return Served(1e3 * n_tokens / self._free_at_ms, fmean(times[-max(1, len(times) // 20) :]))

    def _let_clients_come_and_go(self) -> None:
        while self._to_come and self._to_come[0].at_ms <= self.now_ms:
            client = self._to_come.popleft()
            request = Request([*client.prompt], client.max_tokens, stop_ids=frozenset([_STOP]))
            request.number, self._clients[request] = len(self._clients), client
            self._keys[request] = [
                *accumulate(client.prompt + client.answer, lambda a, b: hash((a, b)), initial=1)
            ][1:]
            self._scheduler.add(request)
        for request in list(self._keys):
            at, *_, patience = self._clients[request]
            if patience is not None and at + patience <= self.now_ms:
                del self._keys[request]
                self._scheduler.finish(request, "cancelled")

    def _note_if_ended(self, request: Request) -> None:
        if request.finish_reason:
            client = self._clients[request]
            require(
                request.answer == client.answer[: client.max_tokens],
                f"Request {request.number}'s answer is wrong.",
            )
            self._took_ms[request] = self.now_ms - client.at_ms
            del self._keys[request]

    def _launch(self, batch: Batch) -> _Launched:
        check_shape(batch, self._switches)
        size, tokens = self._switches.block_size, []
        for request, start, end, table, _ in batch.chunks:  # as the kernels do: all write, and then all read
            require(request in self._keys, f"Request {request.number} has ended, and is in a batch.")
            for position in range(start, end):
                self._cells[table[position // size] * size + position % size] = self._keys[request][position]
        for request, _, end, table, samples in batch.chunks:
            for first, block in zip(range(0, end, size), table, strict=False):
                wanted = self._keys[request][first : min(end, first + size)]
                if self._cells[block * size : block * size + len(wanted)] != wanted:
                    raise WrongAnswerError(
                        f"Request {request.number} reads block {block} for the positions from {first}, and "
                        "finds other keys. Was it given away while in use, shared too soon, or not computed?"
                    )
            answer = self._clients[request].answer
            tokens += [answer[min(end - len(request.prompt), len(answer) - 1)]] if samples else []
        n_tokens, n_keys = sum(c.end - c.start for c in batch.chunks), sum(c.end for c in batch.chunks)
        work = max(READING_THE_WEIGHTS, EACH_TOKEN * n_tokens) + EACH_KEY * n_keys
        self._free_at_ms = max(self._free_at_ms, self.now_ms) + work
        return _Launched(batch, self._free_at_ms, tokens, self)
