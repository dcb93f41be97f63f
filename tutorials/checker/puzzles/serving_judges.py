"""The judges of the lessons on serving. Each calls the answer many times, and raises at the first mistake."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import torch

from streamscope.emulator.races import Clock
from streamscope.tutorials.checker.puzzles.observer import Observer
from streamscope.tutorials.checker.verdict import WrongAnswerError, require

# Lesson 21


@dataclass(eq=False)
class _Request:
    name: str
    n_left: int
    _n_answers: int

    def __repr__(self) -> str:
        return f"{self.name}(n_left={self.n_left})"


def continuous_batching(schedule_step: Any, seen: Observer) -> None:
    for seed, (seats, budget, longest) in enumerate([(2, 99, 5), (3, 8, 20), (1, 1, 3), (7, 32, 100)]):
        chance, running, waiting = Random(seed), list[_Request](), deque[_Request]()
        for step in range(300):
            if step < 2 or chance.random() < 0.25:
                waiting.append(_Request(f"R{step}", chance.randint(2, longest), chance.randint(1, 9)))
            shown = f"running={running}, waiting={[*waiting][:4]}{' and more' * (len(waiting) > 4)}"
            seen.case = f"{shown}, max_requests={seats} and step_tokens={budget}"
            for request, n_tokens in _one_step(schedule_step, running, waiting, seats, budget):
                request.n_left -= n_tokens
                if not request.n_left:
                    request.n_left, request._n_answers = 1, request._n_answers - 1
            running[:] = [each for each in running if each._n_answers]


def _one_step(
    schedule_step: Any, running: list[_Request], waiting: deque[_Request], seats: int, budget: int
) -> list[tuple[_Request, int]]:
    before, n_running = {each: each.n_left for each in [*running, *waiting]}, len(running)
    batch = schedule_step(running, waiting, seats, budget)
    is_pairs = isinstance(batch, list) and all(isinstance(x, tuple | list) and len(x) == 2 for x in batch)
    are_typed = is_pairs and all(isinstance(a, _Request) and isinstance(b, int) for a, b in batch)
    require(are_typed, f"It must return a list of (request, number of tokens), and not {batch!r:.80}.")
    require(
        all(each.n_left == n for each, n in before.items()), "Do not change n_left: the engine does that."
    )
    require(
        Counter([*running, *waiting]) == Counter([*before]) and {*[*before][:n_running]} <= {*running},
        "A request is lost, or is there twice. Move it: take it out of `waiting`, and add it to `running`.",
    )
    require(len(running) <= seats, f"{len(running)} requests are running, and max_requests is {seats}.")
    require([*waiting] == [*before][len(running) :], "Let the oldest in first, or it may wait for ever.")
    given = dict(batch)
    require(len(given) == len(batch), "A request is in the batch twice.")
    for request, n_tokens in batch:
        require(request in running, f"{request} is in the batch, but not in `running`.")
        require(n_tokens > 0, f"{request} gets {n_tokens} tokens. Leave it out when the budget is used up.")
        require(n_tokens <= request.n_left, f"{request} gets {n_tokens} tokens, which is more than it has.")
    unused = budget - sum(given.values())
    require(unused >= 0, f"The batch has {budget - unused} tokens. Give a long prompt only what is left.")
    for request in [*before][:n_running]:
        is_stalled = request.n_left == 1 and request not in given
        require(not is_stalled, f"{request} gets no token, so its answer stalls. Serve the oldest first.")
    if unused:
        is_free = waiting and len(running) < seats
        require(not is_free, f"A place is free, and {[*waiting][:1]} still waits. That is static batching.")
        for request in running:
            advice = "A prompt that does not fit can have a chunk."
            require(
                given.get(request) == request.n_left,
                f"{unused} tokens are unused, and {request} has more. {advice}",
            )
    return list(batch)


# Lesson 22


def block_tables(tables_class: Any, seen: Observer) -> None:
    for seed, (n_blocks, size) in enumerate([(8, 2), (12, 4), (40, 3)]):
        chance, cache = Random(seed), _Cache(tables_class, n_blocks, size, seen)
        if not seed:  # the plainest cases first
            for prompt in [[1, 2, 3], [1, 2, 4], [5, 5, 1, 2, 3]]:
                cache.allocate(prompt)
        for _ in range(1500):
            if not cache.live or (action := chance.random()) < 0.3:
                pieces = [chance.choice([[1] * size, [2] * size, [3]]) for _ in range(chance.randint(1, 4))]
                cache.allocate([token for piece in pieces for token in piece])
            elif action < 0.72:
                cache.append(chance.choice(cache.live))
            else:
                cache.free(chance.choice(cache.live))


@dataclass(eq=False)
class _Sequence:
    prompt: list[int]
    table: list[int]
    length: int

    def __str__(self) -> str:
        n_more = self.length - len(self.prompt)
        return f"{self.prompt}{f' and {n_more} more' if n_more else ''} in {self.table}"


class _Cache:
    """Knows what each block holds: a full block of a prompt is named by all the tokens up to its end."""

    def __init__(self, tables_class: Any, n_blocks: int, size: int, seen: Observer) -> None:
        self._theirs, self._n_blocks, self._size, self._seen = (
            tables_class(n_blocks, size),
            n_blocks,
            size,
            seen,
        )
        self.live: list[_Sequence] = []

    def _begin(self, call: str) -> tuple[dict[int, list[int] | None], int]:
        holders = "; ".join(map(str, self.live)) or "none"
        self._seen.case = f"{call}, with {self._n_blocks} blocks of {self._size}. Sequences: {holders:.200}"
        held = {
            block: self._prefix(each.prompt, i) for each in self.live for i, block in enumerate(each.table)
        }
        return held, self._n_blocks - len(held)

    def _prefix(self, prompt: list[int], i: int) -> list[int] | None:
        return prompt[: (i + 1) * self._size] if (i + 1) * self._size <= len(prompt) else None

    def _require_block(self, block: Any) -> None:
        require(isinstance(block, int) and 0 <= block < self._n_blocks, f"There is no block {block!r}.")

    def allocate(self, prompt: list[int]) -> None:
        held, n_free = self._begin(f"allocate({prompt})")
        prefixes = [self._prefix(prompt, i) for i in range(-(-len(prompt) // self._size))]
        n_new = sum(not each or each not in held.values() for each in prefixes)
        if (table := self._theirs.allocate(list(prompt))) is None:
            causes = (
                "Count only blocks that cannot be shared. Or did `free`, or a call that failed, lose some?"
            )
            require(
                n_new > n_free,
                f"It gives None, but needs {n_new} new blocks, and {n_free} are free. {causes}",
            )
            return
        require(
            isinstance(table, list), f"`allocate` must return a list of blocks or None, not {table!r:.60}."
        )
        require(
            len(table) == len(prefixes), f"The table {table} should have {len(prefixes)} blocks. Round up."
        )
        for block, prefix in zip(table, prefixes, strict=True):
            self._require_block(block)
            if block not in held:
                is_missed = prefix and prefix in held.values()
                require(
                    not is_missed, f"The table {table} has a new block for {prefix}, which it could share."
                )
            elif not prefix:
                raise WrongAnswerError(
                    f"{table} shares block {block}, which is not full: both sequences will write there. "
                    "Or was it freed while another had it?"
                )
            elif (other := held[block]) != prefix:
                has_same_end = other and other[-self._size :] == prefix[-self._size :]
                why = "Keys depend on all the tokens before them too." if has_same_end else _STALE
                raise WrongAnswerError(
                    f"{table} shares block {block}, which holds other keys than those of {prefix}. {why}"
                )
        why = f"Keys depend on all the tokens before them too. {_STALE}"
        require(len({*table}) == len(table), f"{table} has one block twice. {why}")
        self.live.append(_Sequence(prompt, table, len(prompt)))

    def append(self, sequence: _Sequence) -> None:
        held, n_free = self._begin(f"append({sequence.table}, length={sequence.length})")
        before, needs_one = [*sequence.table], sequence.length % self._size == 0
        has_room, should = self._theirs.append(sequence.table, sequence.length), bool(n_free or not needs_one)
        facts = f"The token needs {'a' if needs_one else 'no'} new block, and {n_free} are free."
        lost = " Was a block lost, because its count never came back to 0?" if should and needs_one else ""
        require(has_room is should, f"`append` gives {has_room!r}, and should give {should}. {facts}{lost}")
        is_right = (
            sequence.table[: len(before)] == before
            and len(sequence.table) == len(before) + needs_one * should
        )
        require(is_right, f"The table is now {sequence.table}. {facts} Change the list that you are given.")
        for block in sequence.table[len(before) :]:
            self._require_block(block)
            require(block not in held, f"`append` takes block {block}, which is in use. {_STALE}")
        sequence.length += should

    def free(self, sequence: _Sequence) -> None:
        self._begin(f"free({sequence.table})")
        self.live.remove(sequence)
        self._theirs.free(sequence.table)


_STALE = "A block is free only when its count is 0, and then nobody may find it by its old tokens."

# Lesson 24


def overlap_loop(loop: Any, seen: Observer) -> None:
    for sizes in ([2, 2, 2, 2, 2], [1], [1, 3, 8, 2, 0, 5, 5, 1, 8, 8]):
        _serve(loop, seen, sizes)


def _serve(loop: Any, seen: Observer, sizes: list[int]) -> None:
    """A size of 0 is a turn in which nothing can be launched until a step has ended."""
    forward, todo = seen.given(lambda inputs: inputs * 3 + 1), deque(sizes)
    scheduled, results, moments = list[list[int]](), list[Any](), list[tuple[int, int, Clock]]()
    n_calls = Counter[str]()

    def schedule() -> list[int]:
        n_calls.update(["schedule"])
        require(
            n_calls["schedule"] < 1000,
            "The loop does not end. Stop when there is no batch, and none is queued.",
        )
        require(
            len(scheduled) - len(results) < 2,
            "Two steps are queued, and it schedules a third. Call `update` first.",
        )
        if size := todo.popleft() if todo else 0:
            scheduled.append([100 * len(scheduled) + i for i in range(size)])
        return list(scheduled[-1]) if size else []

    def update(tokens: Any) -> None:
        is_read = isinstance(tokens, list) and all(isinstance(each, int) for each in tokens)
        require(
            is_read, f"`update` takes a list of ints, as tolist() gives, and got a {type(tokens).__name__}."
        )
        require(len(results) < len(scheduled), "`update` is called more often than there are steps.")
        results.append(tokens)
        moments.append((len(scheduled), len(forward.runs), seen.host_clock))

    seen.start(f"batches of the sizes {sizes}, where 0 is an empty one")
    loop(schedule, forward, update, 8)
    fix = (
        "give each queued step its own pinned buffers and its own event, and call the older event's "
        "synchronize(). An event's wait() holds up only a stream, and not the host."
    )
    for number, (tokens, inputs) in enumerate(zip(results, scheduled, strict=False), 1):
        advice = "Each step has its own length: use only that part of a buffer."
        seen.verify(f"The tokens of step {number}", tokens, torch.tensor(inputs) * 3 + 1, advice, fix)
    require(len(results) == len(scheduled), "The loop ends with a step whose tokens never went to `update`.")
    require(not todo, "The loop ends too soon. After an empty batch, go on if a step was still queued.")
    require(len(forward.runs) == len(scheduled), "`forward` must be called once for each batch.")
    after_a_gap = {sum(map(bool, sizes[:i])) for i, size in enumerate(sizes) if not size}
    for number, (n_scheduled, n_launched, clock) in enumerate(moments[:-1], 1):
        if number not in after_a_gap:
            rule = (
                f"When step {number} goes to `update`, step {number + 1} is not queued. The device is idle."
            )
            require(n_scheduled == n_launched > number, rule)
            rule = f"That is before step {number + 1} is queued, so the queue runs empty. Queue first."
            seen.forbid_wait_for(forward.runs[number - 1], forward.runs[number].host_clock, rule)
            rule = f"That also waits for step {number + 1}. Wait only for the copy of step {number}'s tokens."
            seen.forbid_wait_for(forward.runs[number], clock, rule)


# Lesson 25

_P = [[0.5, 0.3, 0.15, 0.05], [0.1, 0.1, 0.2, 0.6], [0.0, 0.7, 0.3, 0.0]]
_Q = [[0.1, 0.6, 0.3, 0.0], [0.4, 0.3, 0.2, 0.1]]
_TRIES, _CLOSE = 40_000, 0.025  # that is over five times the noise


def speculative_decoding(accept_guesses: Any, seen: Observer) -> None:
    chance, drawn, n_kept = Random(0), [Counter[int]() for _ in _P], Counter[int]()
    ends_with_a_guess = False
    for _ in range(_TRIES):
        guesses = [chance.choices(range(4), row)[0] for row in _Q]
        seen.case = f"p={_P}, q={_Q} and guesses={guesses}"
        tokens = accept_guesses([*guesses], [[*row] for row in _Q], [[*row] for row in _P], chance)
        is_list = isinstance(tokens, list) and all(isinstance(each, int) and 0 <= each < 4 for each in tokens)
        require(is_list, f"It must return a list of token ids, and not {tokens!r:.60}.")
        require(
            0 < len(tokens) <= 3,
            f"It gives {tokens}. A pass always gives 1 token, and at most 1 more than the guesses.",
        )
        require(
            tokens[:-1] == guesses[: len(tokens) - 1],
            f"It gives {tokens}. Stop at the first guess that is rejected.",
        )
        ends_with_a_guess |= tokens == guesses
        n_kept[len(tokens) - 1] += 1
        for counts, token in zip(drawn, tokens, strict=False):
            counts[token] += 1
    seen.case = f"p={_P} and q={_Q}, over {_TRIES:,} tries"
    require(
        n_kept[len(_Q)] > 0 or not ends_with_a_guess,
        "When all guesses are kept, one more token is free: draw it from p's last row.",
    )
    for i, counts in enumerate(drawn):
        shares = [counts[token] / max(1, counts.total()) for token in range(4)]
        if counts.total() > 1000 and not _are_close(shares, _P[i]):
            got = [round(each, 2) for each in shares]
            raise WrongAnswerError(
                f"The token in place {i} has the chances {got}, and the model's are {_P[i]}. "
                + _why(shares, i)
            )
        if i < len(_Q):
            kept, most = 1 - n_kept[i] / max(1, counts.total()), sum(map(min, _P[i], _Q[i]))
            advice = (
                "The tokens are right, but slower than they could be. Keep a guess with the chance p / q."
            )
            require(
                kept > most - _CLOSE,
                f"It keeps {kept:.0%} of the guesses in place {i}, and {most:.0%} could be kept. {advice}",
            )
    seen.case = "no guesses"
    require(
        accept_guesses([], [], [[0.0, 0.0, 1.0]], chance) == [2], "With no guesses, draw one token from p[0]."
    )


def _are_close(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return all(abs(a - b) < _CLOSE for a, b in zip(ours, theirs, strict=True))


def _why(shares: list[float], i: int) -> str:
    if i == len(_Q):
        return "After the last guess, draw from p's last row."
    p, q = _P[i], _Q[i]
    kept = list(map(min, p, q))
    if _are_close(shares, q):
        return (
            "Those are the draft's own, as if every guess is kept. Keep it with the chance p / q, not q / p."
        )
    if _are_close(shares, [k + (1 - sum(kept)) * each for k, each in zip(kept, p, strict=True)]):
        return "After a rejection it seems to draw from p. Draw from what is missing: max(p - q, 0)."
    if max(shares) > 0.95:
        return "It always takes one token, as greedy decoding does. Here the model draws at random."
    return "Keep a guess with the chance p / q, in that guess's row. Otherwise draw from max(p - q, 0)."
