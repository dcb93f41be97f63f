"""The race checker against a search of every path, and race-free programs against doing it all in order."""

import json
import random
from typing import NamedTuple

import numpy as np
import pytest

from support.devices import full
from support.scripts import run_source

PRELUDE = """
import json, torch, triton, triton.language as tl
from torch.cuda import Event, Stream, default_stream, stream, synchronize

@triton.jit(do_not_specialize=["first", "n"])
def bump(x, first, n):
    offsets = tl.arange(0, 16)
    tl.store(x + first + offsets, tl.load(x + first + offsets, mask=offsets < n) + 1, mask=offsets < n)

s = [default_stream(), Stream(), Stream()]
rows = [torch.tensor(each, device="cuda") for each in ([0, 2], [1, 3], [2, 3])]

def run(program):
    d = [torch.arange(16.0, device="cuda").view(4, 4) * k for k in (1, 2)]
    p = [(torch.arange(16.0) * k).view(4, 4).pin_memory() for k in (3, 4)]
    synchronize()
    read = program(d, p, [Event(), Event()], [])
    synchronize()
    print(json.dumps([read, *(each.tolist() for each in d + p)]))
"""
ROWS = ([0, 2], [1, 3], [2, 3])
# Parts of a 4 by 4 buffer. Those in one list have the same shape.
BLOCKS = ["[:2]", "[2:]", "[1:3]"]
PARTS = [BLOCKS, ["[:, :2]", "[:, 2:]", "[:, ::2]", "[:, 1::2]", ".T[:, :2]"], ["[0]", "[:, 3]", "[3]"]]


class Use(NamedTuple):
    node: int
    line: int
    elements: frozenset
    is_write: bool


class Program:
    """Writes each statement, does it at once in NumPy, and adds it to a graph of what comes before what."""

    def __init__(self, seed, lines):
        self.chance, self.lines, self.uses, self.read = random.Random(seed), lines, [], []
        self.values = [np.arange(16.0).reshape(4, 4) * k for k in (1, 2, 3, 4)]
        self.before = [[]]  # for each node, those right before it
        self.host, self.ends, self.events = 0, [0, 0, 0], [0, 0]
        lines.append(f"def program_{seed}(d, p, e, read):")
        share_of_waits = self.chance.choice([0.2, 0.5, 0.75])
        for _ in range(self.chance.randrange(4, 24)):
            self.order() if self.chance.random() < share_of_waits else self.work()
        lines += ["    return read", f"run(program_{seed})"]

    def node(self, *earlier):
        self.before.append(earlier)
        return len(self.before) - 1

    def order(self):
        a, b, e = self.chance.randrange(3), self.chance.randrange(3), self.chance.randrange(2)
        match self.chance.choice(["record", "record", "wait", "stream", "stream", "sync", "event", "all"]):
            case "record":
                code, self.events[e] = f"e[{e}].record(s[{a}])", self.ends[a]
            case "wait":
                code, self.ends[a] = f"s[{a}].wait_event(e[{e}])", self.node(self.ends[a], self.events[e])
            case "stream":
                code, self.ends[a] = f"s[{a}].wait_stream(s[{b}])", self.node(self.ends[a], self.ends[b])
            case "sync":
                code, self.host = f"s[{a}].synchronize()", self.node(self.host, self.ends[a])
            case "event":
                code, self.host = f"e[{e}].synchronize()", self.node(self.host, self.events[e])
            case _:
                code, self.host = "synchronize()", self.node(self.host, *self.ends)
        self.lines.append(f"    {code}")

    def work(self):
        chance = self.chance
        (d, other), p = chance.sample(["d[0]", "d[1]"], 2), chance.choice(["p[0]", "p[1]"])
        (a, b), (x, y) = chance.choices(chance.choice(PARTS), k=2), chance.choices(BLOCKS, k=2)
        first, n, rows = chance.randrange(12), chance.randrange(1, 5), chance.randrange(3)
        run, chosen = f".reshape(16)[{first}:{first + n}]", f"[{ROWS[rows]}]"
        statements = {
            "add": (f"{d}{a}.mul_(2)", f"{d}{a} *= 2", [], [(d, a)]),
            "sum": (f"{d}{a}.add_({other}{b})", f"{d}{a} += {other}{b}", [(other, b)], [(d, a)]),
            "upload": (f"{d}{x}.copy_({p}{y}, non_blocking=True)", f"{d}{x} = {p}{y}", [(p, y)], [(d, x)]),
            "download": (f"{p}{x}.copy_({d}{y}, non_blocking=True)", f"{p}{x} = {d}{y}", [(d, y)], [(p, x)]),
            "item": (f"read.append({d}{a}.sum().item())", f"read.append({d}{a}.sum())", [(d, a)], []),
            "index": (f"{d}.index_fill_(0, rows[{rows}], 5)", f"{d}{chosen} = 5", [], [(d, chosen)]),
            "kernel": (f"bump[(1,)]({d}, {first}, {n})", f"{d}{run} += 1", [], [(d, run)]),
            "write": (f"{p}{a}.add_(3)", f"{p}{a} += 3", [], [(p, a)]),
            "read": (f"read.append({p}{a}.tolist())", f"read.append({p}{a}.tolist())", [(p, a)], []),
        }
        kind, on = chance.choice(list(statements)), chance.randrange(3)
        code, in_numpy, reads, writes = statements[kind]
        exec(in_numpy, {"d": self.values[:2], "p": self.values[2:], "read": self.read})
        if kind in ("write", "read"):
            node = self.host = self.node(self.host)
            self.lines.append(f"    {code}")
        else:
            node = self.ends[on] = self.node(self.host, self.ends[on])
            self.lines.append(f"    with stream(s[{on}]): {code}")
            if kind == "item":
                self.host = self.node(self.host, node)
        for is_write, parts in [(False, reads), (True, writes)]:
            for buffer, part in parts:
                numbers = eval(f"np.arange(16).reshape(4, 4){part}", {"np": np}).ravel()
                self.uses.append(
                    Use(node, len(self.lines), frozenset((buffer, n) for n in numbers), is_write)
                )

    def leads_to(self, first, second):
        seen = [second]
        for node in seen:
            seen += [each for each in self.before[node] if each not in seen]
        return first in seen

    def races(self):
        return {
            (f"script.py:{a.line}", f"script.py:{b.line}")
            for i, a in enumerate(self.uses)
            for b in self.uses[i + 1 :]
            if (a.is_write or b.is_write) and a.elements & b.elements and not self.leads_to(a.node, b.node)
        }


@pytest.mark.parametrize(
    "seeds", [range(150), *(full(range(start, start + 950)) for start in (150, 1100, 2050))], ids=str
)
def test_random_programs(tmp_path, seeds):
    lines = PRELUDE.splitlines()
    programs = [Program(seed, lines) for seed in seeds]
    run = run_source(tmp_path, "\n".join(lines))
    assert (run.returncode, run.stderr, run.overall["warnings"]) == (1, "", [])
    found = {(race["first"], race["second"]) for race in run.overall["races"]}
    assert found == set().union(*(program.races() for program in programs))
    race_free = [pair for pair in zip(programs, run.stdout.splitlines(), strict=False) if not pair[0].races()]
    assert len(programs) / 4 < len(race_free) < len(programs) * 3 / 4
    for program, printed in race_free:
        assert json.loads(printed) == [program.read, *(each.tolist() for each in program.values)]
