"""The lessons on serving, and the two projects: right answers pass, and wrong ones are told why."""

import importlib
import json
import re
import signal
import sys

import pytest

from streamscope.common.switches import EngineSwitches
from streamscope.serving import Engine
from streamscope.tutorials.catalog import LESSONS, find_lesson
from streamscope.tutorials.checker.own_scheduler import learners_scheduler
from streamscope.tutorials.checker.substitution import with_learners_kernels
from streamscope.tutorials.lab import Result
from support.answers import bundled_runs, graded, solution, write_changed
from support.checkpoints import load_on, some_tokens
from support.commands import NOT_LINUX, streamscope
from support.devices import full_after, on
from support.recordings import opened
from support.server import server

SERVING = [lesson for lesson in LESSONS if lesson.folder == "serving"]
STEP, BLOCKS, PAGED, LOOP, GUESS = (lesson.name for lesson in SERVING)
TRAIN, STARTER = "slow_training", "the starter"
CASES = [
    *(([lesson], "^passed$") for lesson in (STEP, BLOCKS, LOOP, GUESS, TRAIN)),
    ([STEP, STARTER], "That is static batching"),
    ([STEP, "popleft()", "pop()"], "oldest in first"),
    ([STEP, "waiting.popleft()", "waiting[0]"], "lost, or is there twice"),
    ([STEP, "< max_requests", "<= max_requests"], "max_requests is 2"),
    ([STEP, "budget -= n_tokens", "pass"], "only what is left"),
    (
        [STEP, "if n_tokens := min(request.n_left, budget)", "if (n_tokens := request.n_left) <= budget"],
        "a chunk",
    ),
    ([STEP, "request in running:", "request in running[::-1]:"], "answer stalls"),
    ([BLOCKS, STARTER], "which it could share"),
    ([BLOCKS, "tokens[:end]) if", "tokens[end - self.block_size : end]) if"], "all the tokens before them"),
    ([BLOCKS, " if end <= len(tokens) else None", ""], "which is not full"),
    ([BLOCKS, "del self.block_of[self.prefix_of.pop(block)]", "pass"], "its old tokens|None, but needs"),
    ([BLOCKS, "self.ref_counts[table[-1]] += 1", "pass"], "are free"),
    ([BLOCKS, "if self.ref_counts[block] == 0", "if True"], "in use|could share|its old tokens|freed while"),
    ([LOOP, STARTER], "step 2 is not queued"),
    ([LOOP, "inputs[turn]", "inputs[0]"], "A race"),
    ([LOOP, "outputs[turn]", "outputs[0]"], "A race.*\n.*second buffer"),
    ([LOOP, "arrived.synchronize()", "torch.cuda.synchronize()"], "also waits for step 2"),
    ([LOOP, "arrived.synchronize()", "pass"], "A race"),
    ([LOOP, " or previous:", ":"], "never went to `update`"),
    ([LOOP, '"cuda", non_blocking=True', '"cuda"'], "queue runs empty"),
    ([GUESS, STARTER], "every guess is kept"),
    ([GUESS, "draw(missing, chance)", "draw(p[i], chance)"], "what is missing"),
    ([GUESS, ">= p[i][guess] / q[i][guess]:", ">= 0:", "draw(missing,", "draw(p[i],"], "keeps 0%"),
    ([GUESS, "[*guesses, draw(p[-1], chance)]", "guesses"], "one more token is free"),
    ([GUESS, "draw(p[-1], chance)", "draw(p[0], chance)"], "last row"),
    ([TRAIN, STARTER], r"Waits in a step: 7.*\n.*\n.*\n.*\n.*\n.*item waits"),
    ([TRAIN, "torch.stack(losses).tolist()", "losses"], "Python's numbers"),
    ([TRAIN, "loss.detach()", "loss.detach().cpu()"], "Waits in a step: 1"),
    ([TRAIN, "ignore_index=IGNORED", "ignore_index=IGNORED, reduction='sum'"], "Train as the starter does"),
    (
        [TRAIN, "table.cuda()", "table.pin_memory()", "table[ids]", "table.cuda(non_blocking=True)[ids]"],
        r"Waits in a step: 0.*\n.*takes [\d.]+ ms",
    ),
    (
        [
            TRAIN,
            "(table[ids] @ experts).relu().mean(0)",
            "sum((table[ids] @ e).relu() for e in experts) / 16",
        ],
        r"Waits in a step: 0.*\n.*takes [\d.]+ ms",
    ),
]


def test_each_answer_gets_its_verdict_with_no_triton(tmp_path):
    files = [tmp_path / f"answer{i}.py" for i in range(len(CASES))]
    for file, ((lesson, *changes), _) in zip(files, CASES, strict=True):
        is_starter = changes == [STARTER]
        write_changed(
            file, lesson, *changes[is_starter:], ending=f"_{'starter' if is_starter else 'solution'}.py"
        )
    said = zip(CASES, graded(files, NOT_LINUX), strict=True)
    assert not [f"{case}: {text}" for (case, wanted), text in said if not re.search(wanted, text)]


@pytest.mark.parametrize("lesson", SERVING, ids=lambda lesson: lesson.name)
def test_a_page_quotes_real_code_and_its_bundled_runs_show_what_it_says(lesson, tmp_path):
    files = [lesson.file(".md").parent / link for link in re.findall(r"\]\((\S+\.py)\)", lesson.page)]
    sources = [" ".join(file.read_text().split()) for file in files]
    for quote in re.findall(r"```python\n(.*?)```", lesson.page, re.DOTALL):
        assert any(" ".join(quote.split()) in each for each in sources), quote
    assert all(name in lesson.page.rpartition("## ")[2] for name in ("vLLM", "SGLang", "llama.cpp"))
    *runs, printed = bundled_runs(lesson, tmp_path)
    claims, (first, second) = importlib.import_module(lesson.module).claims, map(Result, runs)
    assert all(claims(first, second).values()) and not all(claims(second, first).values())
    assert "   yes " in printed and "   NO " not in printed


@pytest.mark.parametrize("lesson", full_after(1, SERVING), ids=lambda lesson: lesson.name)
def test_a_script_saves_its_two_runs(lesson, request, tmp_path, monkeypatch, capsys):
    # The small model's kernels end before the host has launched the next, so there is nothing to overlap.
    model = request.getfixturevalue("real_model" if lesson.name == "overlap_loop" else "small")
    files = [str(tmp_path / name) for name in "ab"]
    monkeypatch.setattr(sys, "argv", ["lesson", "--model", str(model), "--device", "cpu", "--trace", *files])
    importlib.import_module(lesson.module).main()
    assert "   yes " in capsys.readouterr().out
    assert not any(opened(tmp_path / name).cut_because for name in "ab")


@on("cpu")
def test_a_learners_attention_gives_the_engines_tokens(device, small):
    model, prompts = load_on(device, small), [some_tokens(n, n) for n in (1, 15, 40)]
    theirs = with_learners_kernels(model, [solution(PAGED)], EngineSwitches())
    with Engine(model) as ours, Engine(theirs, max_requests=20) as engine:
        assert engine.generate(prompts * 6, 9) == ours.generate(prompts * 6, 9)
        launched = [op.info for each in engine._runner._bound.values() for op in each.kernels]
    assert {info.is_learners for info in launched if info.family == "attention"} == {True, False}


OURS = """
from streamscope.serving.blocks import BlockManager
from streamscope.serving.scheduler import Scheduler
class Blocks(BlockManager):
    pass
class Mine(Scheduler):
    pass
def make_scheduler(s):
    return Mine(s, Blocks(s.n_blocks, s.block_size))
"""
CHEAPEST_FIRST = """def admit(self):
        cost = lambda r: r.n_tokens - 16 * len(self.blocks.cached_prefix(r))
        for r in sorted(self.waiting, key=cost):
            has_seat = len(self.running) < self.switches.max_requests
            if has_seat and not self.blocks.is_prefix_coming(r, self.running):
                self.start(r, len(self.running))"""
SMALL_CHUNKS = """def share_out(self, ready):
        left = lambda r: r.n_tokens - r.n_computed
        budget = min(self.switches.step_tokens, 60)
        for r in sorted(ready, key=left):
            if n := min(left(r), budget):
                yield r, n
                budget -= n"""


def policy(path, *, blocks="pass", scheduler="pass"):
    path.write_text(OURS.replace("pass", "{}").format(blocks, scheduler))
    return path


@pytest.mark.full
def test_a_class_of_schedulers(tmp_path):
    answers = {
        "ours": {},
        "cheapest first": {"scheduler": CHEAPEST_FIRST},
        "small chunks": {"scheduler": SMALL_CHUNKS},
        "never ends": {"blocks": "def free(self, table): pass"},
        "finds other keys": {"blocks": "def _take(self): return 0"},
        "does not exist": {"blocks": "def _take(self): self.ref_counts[0] = 9; return -1"},
        "step_tokens is 24": {
            "scheduler": "def share_out(self, ready): return [(r, r.n_tokens - r.n_computed) for r in ready]"
        },
        "ZeroDivisionError": {"scheduler": "def admit(self): 1 / 0"},
    }
    files = [policy(tmp_path / f"{i}.py", **each) for i, each in enumerate(answers.values())]
    starter = find_lesson("your_scheduler").file("_starter.py")
    ours, cheapest, chunks, *wrong, naive = graded([*files, starter], NOT_LINUX)
    assert ours == 100 and cheapest > 102 and chunks > 102 and "no faster than the naive" in naive
    assert [said for why, said in zip([*answers][3:], wrong, strict=True) if why not in said] == []


def test_a_scheduler_that_crashes_costs_only_its_own_grade_and_other_seeds_give_other_scores(tmp_path):
    crashing = policy(tmp_path / "crashing.py", scheduler="def admit(self): __import__('os')._exit(3)")
    good = policy(tmp_path / "good.py", scheduler=SMALL_CHUNKS)
    crashed, first = json.loads(streamscope("check", crashing, good, "--json", "--seeds", 7).stdout)
    (second,) = json.loads(streamscope("check", good, "--json", "--seeds", 8).stdout)
    assert (
        not crashed["passed"]
        and "score" not in crashed
        and first["passed"]
        and first["score"] != second["score"]
    )


def test_the_real_engine_takes_a_learners_scheduler(device, small, tmp_path):
    starter, prompts = (
        str(find_lesson("your_scheduler").file("_starter.py")),
        [some_tokens(n) for n in (3, 20, 40)],
    )
    model = load_on(device, small)
    with Engine(model) as ours, Engine(model, _make_scheduler=learners_scheduler(starter)) as theirs:
        assert theirs.generate(prompts, 9) == ours.generate(prompts, 9)
    wild = policy(tmp_path / "wild.py", blocks="def _take(self): return 10**6")
    with server(small, "--scheduler", wild) as started:
        assert started.send({"prompt": "a"})[0] == 503
        assert (
            started.end(signal.SIGCONT) == 1
            and "block 1000000, which does not exist" in started.process.stderr.read()
        )
