"""The lessons on streams, the course as a whole, and `streamscope learn`."""

import importlib
import os
import re
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from streamscope.cli.commands.learn import experiment
from streamscope.cli.main import main
from streamscope.tracing.analysis.report import report
from streamscope.tutorials.catalog import LESSONS, PRINTED, ROOT, find_lesson
from streamscope.visualizer.bundled import UNLABELLED, bundled_path
from support.commands import streamscope
from support.recordings import opened

STREAMS = [lesson for lesson in LESSONS if not lesson.is_about_kernels]
TIME = r"[\d.]+ [nµm]?s"

# What each page relies on that does not depend on the clock. The test model has 30 operations a token.
PRINTS = {
    "why_synchronize_looks_slow": [r"context.py:\d+\(synchronize\)", r"second synchronize +[\d.]+ ms"],
    "timing_a_kernel": [rf"bare clock +{TIME}", rf"own stamps +{TIME}", rf"third +{TIME}"],
    "reading_too_early": [r"never +['\"]", r"\n +8 +(fresh|stale|torn|empty)"],
    "copies_that_block": [r"pageable .* 0\n", r"blocking .* 0\n"],
    "hidden_waits": [rf"log_first( +{TIME}){{4}}"],
    "launch_bound": [r"eager +30 ", r"graph +3 "],
    "running_ahead": [r"device +4 B", r"ahead +4 B", "texts are the same"],
    "two_streams": [r"after it\n\n.*\n +1 +1.00 .*\n +2 +1.00 ", r"True +1.00 "],
    "late_errors": [
        r"at_the_end\n +raised by synchronize, 30 launches",
        r"each\n +raised by synchronize, 0 launches",
    ],
}


@pytest.mark.parametrize("lesson", STREAMS, ids=lambda lesson: lesson.name)
def test_a_lesson_runs_and_its_two_runs_can_be_watched(lesson, small, tmp_path, monkeypatch, capfd):
    files = [tmp_path / "a", tmp_path / "b"]
    monkeypatch.setattr(
        sys, "argv", ["lesson", *map(str, ["--model", small, "--device", "cpu", "--trace", *files])]
    )
    for name in ("STREAMSCOPE_CACHE", "TRITON_CACHE_DIR"):  # one lesson changes these
        monkeypatch.setenv(name, os.environ.get(name, str(tmp_path)))
    importlib.import_module(lesson.module).main()
    output = capfd.readouterr().out
    for pattern in PRINTS[lesson.name]:
        assert re.search(pattern, output), output

    first, second = map(opened, files)
    one, other = first.switches[-1].switches, second.switches[-1].switches
    assert sum(value != other[name] for name, value in one.items()) == 1
    screens = pytest.importorskip("support.screens", exc_type=ImportError)
    scene = screens.paused(first)
    scene.other = screens.paused(second)
    assert "Figures" in screens.after_keys("full_stop i p c", scene)


@pytest.mark.parametrize("lesson", STREAMS, ids=lambda lesson: lesson.name)
def test_a_lesson_comes_with_its_two_runs_and_what_it_printed(lesson, tmp_path):
    with ZipFile(lesson.recorded) as archive:
        first, second = (opened(Path(archive.extract(name, tmp_path))) for name in lesson.run_names)
        printed = archive.read(PRINTED).decode()
    one, other = first.switches[-1].switches, second.switches[-1].switches
    assert sum(value != other[name] for name, value in one.items()) == 1
    assert printed.startswith(f"Recorded on {first.info.machine}.")
    headings = re.findall(r'print\("(\d\. [^"\\]+)', lesson.file(".py").read_text())
    assert [each for each in headings if each not in printed] == []


def squeezed(code):
    return " ".join(code.split())


@pytest.mark.parametrize("lesson", STREAMS, ids=lambda lesson: lesson.name)
def test_quoted_code_is_the_source(lesson):
    files = [
        lesson.file(".py"),
        ROOT.resolve().parent / "llama/loops.py",
        ROOT.resolve().parent / "llama/pipeline.py",
    ]
    quotes = re.findall(r"```python\n(.*?)```", lesson.page, re.DOTALL)
    assert quotes
    for quote in quotes:
        assert any(squeezed(quote) in squeezed(file.read_text()) for file in files), quote


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_a_page_has_every_part_and_is_in_the_index(lesson):
    headings = re.findall(r"^## (\w+)", lesson.page, re.MULTILINE)
    assert [each for each in headings if each in ("Predict", "Run", "Look", "Why", "Exercise")] == [
        "Predict",
        "Run",
        "Look",
        "Why",
        "Exercise",
    ]
    assert "<details>" in lesson.page
    assert f"({lesson.folder}/{lesson.name}.md)" in (ROOT / "README.md").read_text()


def prose(page):
    return re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)


def test_every_link_between_pages_leads_somewhere():
    root = ROOT.resolve().parent
    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("tutorials/**/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", prose(page))]
    assert len(links) > 40
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("name", "verdict"),
    list(zip(UNLABELLED, ["other work", "Waiting after every", "Launching"], strict=True)),
)
def test_the_labs_recordings_hide_their_switches_and_show_their_cause(name, verdict):
    recording = opened(bundled_path(name))
    assert [each.switches for each in recording.switches] == [{}]
    assert verdict in report(recording)["decode"]["verdict"]
    assert (
        f"`{name}` | `{UNLABELLED[name].options.split(maxsplit=2)[2]}`"
        in (ROOT / "instructors.md").read_text()
    )


def test_learn_with_no_terminal(capsys):
    assert streamscope("learn", "--list").stdout.split() == [lesson.name for lesson in LESSONS]
    assert (main(["learn", "3"]), capsys.readouterr().out) == (0, LESSONS[2].page)
    assert (main(["learn", "nothing"]), "--list" in capsys.readouterr().err) == (2, True)


def test_a_starter_never_overwrites_a_learners_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["learn", "rms_norm", "--starter"]) == 0
    (starter,) = tmp_path.iterdir()
    assert "@triton.jit" in starter.read_text()
    starter.write_text("mine")
    assert (main(["learn", "rms_norm", "--starter"]), starter.read_text()) == (2, "mine")


def test_a_kernel_lessons_experiment_is_the_model_with_the_solution_and_without(small, tmp_path):
    files = [str(tmp_path / name) for name in "ab"]
    for command in experiment(find_lesson("residual_add"), str(small), files):
        assert main(command[command.index("generate") :]) == 0
    theirs, ours = (opened(Path(file)) for file in files)
    assert [any(info.is_learners for info in each.table) for each in (theirs, ours)] == [True, False]
    assert [token.id for token in theirs.tokens] == [token.id for token in ours.tokens]
    screens = pytest.importorskip("support.screens", exc_type=ImportError)
    scene = screens.paused(theirs)
    scene.other, scene.page = screens.paused(ours), "compare"
    assert screens.after_keys("", scene).count("your kernel") == 1
