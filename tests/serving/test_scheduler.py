"""The scheduler and the blocks, under both real loops, on a device that is a few lines of Python."""

import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from random import Random

import pytest

from streamscope.common.switches import EngineSwitches
from streamscope.serving import Request, loops
from streamscope.serving.blocks import BlockManager
from streamscope.serving.scheduler import Batch, Scheduler

SIZE = 16


def key_after(key, token):
    """Like a real key, it depends on all the tokens before it."""
    return hash((key, token))


def alone(request):
    key, answer = reduce(key_after, request.prompt, 0), []
    while len(answer) < request.max_tokens and not request.stop_ids.intersection(answer[-1:]):
        answer.append(key % 50)
        key = key_after(key, answer[-1])
    return answer


@dataclass
class Queued:
    world: "World"
    batch: Batch
    chunks: list

    def wait(self):
        """Only now does it run."""
        cells, sampled = self.world.cells, {}
        assert self.world.queue.pop(0) is self
        for request, start, end, table, tokens in self.chunks:
            slots = [table[p // SIZE] * SIZE + p % SIZE for p in range(end)]
            tokens += [] if len(tokens) == end - start else [self.world.sampled[request]]
            for p, token in enumerate(tokens, start):
                cells[slots[p]] = key_after(cells[slots[p - 1]] if p else 0, token)
            known = (request.prompt + alone(request))[:end]
            keys = [reduce(key_after, known[: p + 1], 0) for p in range(SIZE - 1, len(known), SIZE)]
            assert [cells[slot] for slot in slots[SIZE - 1 : len(known) : SIZE]] == keys
            sampled[request] = cells[slots[-1]] % 50
        self.world.sampled = sampled
        return [sampled[chunk.request] for chunk in self.batch.chunks if chunk.samples]


class World:
    def __init__(self, n_blocks=100, **switches):
        self.switches = s = EngineSwitches(cache_tokens=n_blocks * SIZE, **switches)
        self.blocks = BlockManager(n_blocks, SIZE, prefix_cache=s.prefix_cache)
        self.scheduler = Scheduler(s, self.blocks)
        self.cells, self.sampled, self.queue, self.batches = {}, {}, [], []
        self.blocks._take = lambda take=self.blocks._take: self.taken(take())
        loop = loops.overlapping if s.overlap else loops.plain
        self.steps = loop(self.scheduler.schedule, self.launch, self.scheduler.update)

    def taken(self, block):
        assert not any(block in chunk[3] for each in self.queue for chunk in each.chunks), (
            "a queued step names it"
        )
        return block

    def launch(self, batch):
        s, n_tokens = self.switches, sum(c.end - c.start for c in batch.chunks)
        assert len(batch.chunks) <= s.max_requests and (n_tokens <= s.step_tokens or not s.chunking)
        for _, start, end, table, _ in batch.chunks:
            written = {table[p // SIZE] for p in range(start, end)}
            assert start < end and all(self.blocks.ref_counts[block] == 1 for block in written), (
                "it is shared"
            )
        chunks = [(r, start, end, [*table], r.tokens(start, end)) for r, start, end, table, _ in batch.chunks]
        self.queue.append(Queued(self, batch, chunks))
        self.batches.append({c.request.number: c.end - c.start for c in batch.chunks})
        return self.queue[-1]

    def step(self):
        next(self.steps)
        tables = [each.block_table for each in self.scheduler.running]
        tables += [table for batch in self.scheduler.queued for table in batch.to_free]
        named, blocks = Counter(block for table in tables for block in table), self.blocks
        assert named == {block: n for block, n in enumerate(blocks.ref_counts) if n}
        assert sorted([*named, *blocks.empty, *blocks.cached]) == list(range(len(blocks.ref_counts)))

    def run(self, *requests):
        """Each is a prompt and its max_tokens."""
        requests = [Request(list(prompt), n, number=i) for i, (prompt, n) in enumerate(requests)]
        self.batches.clear()
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.has_work:
            self.step()
        assert [each.answer for each in requests] == list(map(alone, requests))
        return requests


def play(seed):
    chance = Random(seed)
    world = World(
        chance.choice([8, 12, 40]),
        **{name: chance.random() < 0.8 for name in ("overlap", "prefix_cache", "chunking")},
        batching=chance.choice(["continuous"] * 4 + ["static"]),
        max_requests=chance.choice([1, 3, 8]),
        step_tokens=chance.choice([2, 7, 40, 512]),
    )
    stems, requests = [[chance.randrange(50) for _ in range(64)] for _ in range(2)], []
    for _ in range(20_000):
        if len(requests) < 30 and chance.random() < 0.3:
            prompt = chance.choice(stems)[: chance.choice([0, 16, 32, chance.randrange(64)])]
            prompt += [chance.randrange(50) for _ in range(chance.choice([0, 9]) or not prompt)]
            stops = frozenset(chance.sample(range(50), chance.choice([0, 2])))
            requests.append(Request(prompt, chance.randint(1, 55), stop_ids=stops))
            stems.append(prompt + alone(requests[-1]))  # as a chat goes on
            world.scheduler.add(requests[-1])
        if requests and chance.random() < 0.03 and not (each := chance.choice(requests)).finish_reason:
            world.scheduler.finish(each, "cancelled")
        world.step()
        if len(requests) == 30 and not world.scheduler.has_work:
            break
    for each in requests:
        assert each.answer == alone(each)[: len(each.answer) if each.finish_reason == "cancelled" else None]
        assert each.finish_reason
    assert not any(world.blocks.ref_counts) and not world.queue
    return requests


def test_random_workloads_keep_the_invariants():
    requests = [each for seed in range(60) for each in play(seed)]
    assert (
        min(Counter(each.finish_reason for each in requests)[why] for why in ("length", "stop", "cancelled"))
        > 50
    )
    assert (
        sum(each.n_preemptions for each in requests) > 50
        and sum(each.n_cached > 0 for each in requests) > 200
    )


def test_the_invariants_notice_blocks_that_are_freed_too_early(monkeypatch):
    def at_once(self, request):
        self.running.remove(request)
        self.blocks.free(request.block_table)
        request.block_table = []

    monkeypatch.setattr(Scheduler, "_stop_running", at_once)
    with pytest.raises(AssertionError, match=r"a queued step names it|it is shared"):
        [play(seed) for seed in range(20)]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("batching", "batches"),
    [
        ("continuous", [{0: 2, 1: 3}, {1: 1, 2: 4}, {1: 1, 2: 1}]),
        ("static", [{0: 2, 1: 3}, {1: 1}, {1: 1}, {2: 4}, {2: 1}]),
    ],
)
def test_a_free_seat_is_taken_at_once_unless_the_batch_is_static(batching, batches, overlap):
    world = World(max_requests=2, batching=batching, overlap=overlap)
    world.run((range(2), 1), (range(3), 3), (range(4), 2))
    assert world.batches == batches


@pytest.mark.parametrize(
    ("chunking", "batches"),
    [(True, [{0: 1, 1: 9}, {0: 1, 1: 9}, {0: 1, 1: 2}]), (False, [{0: 1, 1: 20}, {0: 1}, {0: 1}])],
)
def test_a_long_prompt_shares_its_steps_with_the_others_tokens(chunking, batches):
    world = World(step_tokens=10, chunking=chunking)
    world.run(([1], 3), (range(20), 1))
    assert world.batches == batches


@pytest.mark.parametrize(("prefix_cache", "n_cached"), [(True, [0, 32, 32, 16]), (False, [0] * 4)])
def test_a_burst_computes_its_common_prefix_once(prefix_cache, n_cached):
    prompts = [[*range(40), 1], [*range(40), 2], range(33), range(32)]
    requests = World(prefix_cache=prefix_cache).run(*[(each, 2) for each in prompts])
    assert [each.n_cached for each in requests] == n_cached


def test_the_least_recently_used_block_is_evicted_and_a_prompts_end_first():
    world, (a, b, c) = World(6, overlap=False), ([n] * 33 for n in range(3))
    n_cached = [world.run((prompt, 1))[0].n_cached for prompt in (a, b, a, c, a, b)]
    assert n_cached == [0, 0, 32, 0, 32, 16]


def test_the_newest_is_preempted_and_an_endless_stream_starves_nobody():
    assert [each.n_preemptions for each in World(5).run(([1], 70), ([2], 70))] == [0, 1]
    world, large = World(8), Request([1] * 100, 29)
    for n in range(100):
        world.scheduler.add(large if n == 10 else Request([n % 50], 20))
        world.step()
    assert large.finish_reason == "length"


def test_they_need_no_torch():
    code = "import sys, streamscope.serving.loops; print(sorted({'torch', 'triton'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
