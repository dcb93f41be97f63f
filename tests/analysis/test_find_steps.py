"""A step is one turn of the program's own loop, with marks or without, and whatever its waits are."""

import json
from itertools import pairwise

import pytest

from streamscope.analysis.files import read_recording
from streamscope.analysis.steps import all_steps
from support import FORMATS
from support.commands import streamscope
from support.devices import full
from support.profiles import Profile

LAYER = ["norm", "gemv", "rope", "flash_attention", "gemv", "add", "norm", "gemv", "silu", "gemv", "add"]
PASS = ["embedding", *LAYER * 6, "norm", "gemv"]
TOKEN = [*PASS, "argmax"]
PROMPT = [name.replace("gemv", "gemm") for name in TOKEN]
MLP = ["gemm", "relu", "gemm", "relu", "gemm"]


def profile_of(*names):
    """Each is a kernel, a "wait" for one number, an "upload", or "<name" and ">" around a range."""
    profile, ranges = Profile(), []
    for i, name in enumerate(names):
        t = 100 * i
        if name == "wait":
            profile.copy((t, t + 60), (t + 40, t + 50))
        elif name == "upload":
            profile.copy((t, t + 5), (t + 10, t + 20), "HtoD (Pinned -> Device)")
        elif name == "graph":
            launch = profile.call("cudaGraphLaunch", t, t + 5)
            for n, node in enumerate(MLP):
                profile.work(launch, t + 10 + 9 * n, t + 18 + 9 * n, node)
        elif name.startswith("<"):
            ranges.append((name[1:], t))
        elif name == ">":
            profile.add("user_annotation", *ranges.pop(), t)
        else:
            profile.launch(t, t + 10, t + 50, name)
    return profile


def kernels_of_turns(recording):
    turns = [step for step in all_steps(recording) if not step.is_partial]
    return [sum(op.info.kind == "kernel" for op in step.ops) for step in turns]


PROGRAMS = {
    "tokens": (["fill"] * 20 + PROMPT + TOKEN * 9 + ["cat"], [70] * 10),
    "two tokens": (TOKEN * 2, [70] * 2),
    "tokens that are read": ([*TOKEN, "wait"] * 8, [70] * 8),
    "tokens that are read now and then": ([*TOKEN * 4, "wait"] * 3, [70] * 12),
    "a wait in each layer": (["embedding", *[*LAYER, "wait"] * 6, "norm", "gemv", "argmax"] * 5, [70] * 5),
    "tokens of four prompts": ((PROMPT + TOKEN * 5) * 4, [70] * 24),
    "tokens with a log": ([*TOKEN * 3, "mean", "wait"] * 4, [70, 70, 71] * 3 + [70] * 3),
    "passes that choose no token": (PASS * 5, [69] * 5),
    "two passes": (PASS * 2, [69] * 2),
    "one pass, whose layers are no steps": (PASS, [69]),
    "no name that is unique in a turn": (["fill", *MLP * 7], [5] * 7),
    "a set-up with a loop of its own": (["normal", "mul"] * 30 + MLP * 8, [5] * 8),
    "epochs that add one kernel": ([*MLP * 6, "div", "wait"] * 4, ([5] * 5 + [6]) * 3 + [5] * 6),
    "a warm-up, and then a graph": (MLP * 3 + ["graph"] * 10, [5] * 10),
    "a few optimizer steps, and then tokens": (
        [*MLP, "<Optimizer.step#A", "sgd", ">"] * 3 + TOKEN * 5,
        [70] * 5,
    ),
    "ranges around epochs": (["<epoch", *[*MLP, "<Optimizer.step#A", "sgd", ">"] * 5, ">"] * 3, [6] * 15),
    "ranges around layers": (
        ["embedding", *["<layer", *LAYER, ">"] * 6, "norm", "gemv", "argmax"] * 4,
        [70] * 4,
    ),
    "a range around a part": (["<forward", *MLP, ">", "sgd", "wait"] * 4, [6] * 4),
    "only copies": (["upload", "wait"] * 5, [0] * 5),
    "one kernel": (["gemm"] * 30, [1] * 30),
    "no loop": (["a", "b", "c", "a", "d", "e", "f", "g"], [8]),
    "ranges": (["fill", *["<step", *MLP, *MLP, ">"] * 4], [10] * 4),
    "numbered ranges": ([name for i in range(4) for name in (f"<step {i}", *MLP * 2, ">")], [10] * 4),
    "ranges in two epochs": (["<epoch", *["<batch", *MLP * 2, ">"] * 4, ">"] * 2, [10] * 8),
    "a range that does not repeat": (["<generate", *TOKEN * 5, ">"], [70] * 5),
    "another range first": (
        ["<load", "fill", ">", *["<step", *MLP * 2, ">"] * 4],
        [10] * 4,
    ),
    "a range around each layer's attention": (
        [part for name in TOKEN * 5 for part in (["<attn", name, ">"] if "flash" in name else [name])],
        [70] * 5,
    ),
    "an optimizer after two batches": ([*MLP * 2, "<Optimizer.step#SGD.step", "sgd", ">"] * 5, [11] * 5),
    "training, and then an evaluation": (
        [*MLP, "loss", *MLP, "<Optimizer.step#A", "sgd", ">"] * 5 + [*MLP, "eq"],
        [12] * 5,
    ),
    "torch's own range, which an evaluation has too": (
        ["<DataParallel.forward", *MLP * 2, ">", "loss", "<Optimizer.step#A", "sgd", ">"] * 4
        + ["<DataParallel.forward", *MLP * 2, ">"] * 4,
        [12] * 4,
    ),
    "a last turn that prefetches nothing": (
        ["sub", "div", *PASS, "topk", "sum", "mul"] * 6 + [*PASS, "topk", "sum", "mul"],
        [74] * 6 + [72],
    ),
    "turns that differ by chance": (
        [
            name
            for n in (0, 1) * 4
            for name in (*MLP * 6, *["flip"] * n, "gemm", "<Optimizer.step#A", "sgd", ">")
        ],
        [32, 33] * 4,
    ),
    "two optimizers": (
        [*MLP, "<Optimizer.step#A", "sgd", ">", *MLP * 2, "<Optimizer.step#A", "sgd", ">"] * 6,
        [17] * 6,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_turns_of_a_profile(tmp_path, name):
    launches, expected = PROGRAMS[name]
    found = kernels_of_turns(profile_of(*launches).opened(tmp_path))
    assert found == expected


def test_a_turn_has_the_copy_of_its_input_and_the_read_of_its_result(tmp_path):
    names = ["upload"] * 5 + ["upload", *MLP, "wait"] * 4 + ["wait"] * 3
    recording = profile_of(*names).opened(tmp_path)
    assert [(step.time // 100_000, step.is_partial) for step in recording.steps] == [
        *[(0, True), (5, False), (12, False), (19, False), (26, False), (32, True)]
    ]


def test_a_turn_of_several_ranges_begins_where_the_first_comes_again(tmp_path):
    profile = Profile()
    profile.add("user_annotation", "everything", 0, 4_000)
    for begin, end in pairwise(range(0, 4_001, 1_000)):
        profile.add("user_annotation", "backward" if begin % 2_000 else f"forward {begin}", begin, end)
        profile.launch(begin + 10, begin + 20, end)
    profile.call("cudaDeviceSynchronize", 4_010, 4_020)
    steps = [(step.time // 1000, step.name) for step in profile.opened(tmp_path, "nsight").steps]
    assert steps == [(0, "forward 0"), (2_000, "forward 2000"), (4_000, "after the last step")]


SCRIPT = """
import torch
from torch import nn

model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).cuda()
optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(2, 8)

def train(waits):
    for epoch in range(2):
        for i in range(6):
            loss = model(x.pin_memory().to("cuda", non_blocking=True)).sum()
            if waits and loss.isnan():
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if waits:
                total = loss.item()
        print(float(loss.detach()))

def decode(waits):
    h = x.cuda()
    for i in range(12):
        for layer in model:
            h = layer(h).tanh()
        h = h / h.norm()
        logs = waits and i % 3 == 0
        if logs:
            print(h.mean().item())

def marked(waits):
    h = x.cuda()
    for i in range(12):
        with torch.profiler.record_function("turn"):
            for _ in range(1 + i % 4):
                h = h + 1
            if waits:
                torch.cuda.synchronize()

{loop}({waits})
torch.cuda.synchronize()
torch.save(model.state_dict(), "model.pt")
"""
EACH_EPOCH = "print(float(loss.detach()))"


@pytest.mark.parametrize(
    ("loop", "waits", "counts"),
    [
        ("train", True, {"if waits and loss.isnan():": 11, "total = loss.item()": 11, EACH_EPOCH: 2}),
        full("train", False, {EACH_EPOCH: 2}),
        ("decode", True, {"print(h.mean().item())": 3}),
        ("marked", True, {"torch.cuda.synchronize()": 11}),
    ],
)
def test_the_turns_of_a_script(tmp_path, monkeypatch, loop, waits, counts):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "loop.py").write_text(SCRIPT.format(loop=loop, waits=waits))
    run = streamscope("run", "--device", "cpu", "--trace", tmp_path / "run", script)
    assert run.returncode == 0, run.stderr
    figures = json.loads(streamscope("report", tmp_path / "run", "--json").stdout)
    assert [step["is_set_up"] for step in figures["steps"]] == [True, *[False] * 12, True]
    found = {wait["text"]: wait["count"] for wait in figures["loop"]["waits"]}
    assert (found, len(figures["overall"]["waits"]) > len(found)) == (counts, True)
    assert figures["steady"]["last"] in (12, 13)  # the last turn is left out if it was much shorter
    assert "(11 steady steps)" in run.stdout


def test_an_older_recording_of_a_script_gets_the_same_steps_as_a_new_one():
    old, new = (read_recording(FORMATS / f"version-{version}-script.jsonl") for version in (2, 3))
    assert [step.is_partial for step in old.steps] == [step.is_partial for step in new.steps]
