"""The lessons on streams, the course as a whole, and `streamscope learn`."""

import importlib
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest.importorskip("textual")

from streamscope.analysis.report import report
from streamscope.cli.commands.learn import experiment
from streamscope.cli.main import main
from streamscope.tutorials import conclusions
from streamscope.tutorials.catalog import LESSONS, ROOT, find_lesson
from streamscope.tutorials.checker.learners_file import lessons_named_in
from streamscope.tutorials.lab import Result
from streamscope.visualizer.bundled import UNLABELLED, bundled_path
from streamscope.visualizer.terminal_app import to_ascii
from support.answers import bundled_runs
from support.commands import streamscope
from support.devices import full
from support.recordings import opened

STREAMS = [lesson for lesson in LESSONS if lesson.folder == "streams"]
SLOWEST = {"late_errors", "reading_a_profile"}
TIME = r"[\d.]+ [nµm]?s"

# The conclusions that follow from order alone, so that they hold on a busy machine. The test model has 30
# operations a token. Those about times are tested on the bundled runs.
PRINTS = {
    "why_synchronize_looks_slow": [r"context.py:\d+\(synchronize\)"],
    "timing_a_kernel": [rf"bare clock +{TIME}", rf"own stamps +{TIME}"],
    "reading_too_early": [r"yes +With the wait, every read is fresh"],
    "copies_that_block": [
        r"yes +With pageable memory, it returns when the queue is empty",
        r"blocking .* 0\n",
    ],
    "hidden_waits": [rf"log_first( +{TIME}){{4}}"],
    "launch_bound": [r"eager +30 ", r"graph +3 ", r"yes +The graph needs far fewer"],
    "running_ahead": [r"device +4 B", r"ahead +4 B", r"yes +The three texts are the same"],
    "two_streams": [r"yes +For each token after it, only one", r"yes +The copy overlaps with nothing"],
    "late_errors": [r"30 launches after", r"yes +With one wait at the end", r"yes +With a wait after each"],
    "reading_a_profile": [r"yes +The line that logs waits twelve times, or once"],
}


def n_differences(first, second):
    """A script's two runs differ in its argument."""
    if first.kind == "script":
        return 1
    one, other = first.switches[-1].switches, second.switches[-1].switches
    return sum(value != other[name] for name, value in one.items())


@pytest.mark.parametrize(
    "lesson",
    [full(each) if each.name in SLOWEST else each for each in STREAMS],
    ids=lambda lesson: lesson.name,
)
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
    assert n_differences(first, second) == 1
    screens = pytest.importorskip("support.screens", exc_type=ImportError)
    scene = screens.paused(first)
    scene.other = screens.paused(second)
    assert "Figures" in screens.after_keys("full_stop i p c", scene)


@pytest.mark.parametrize("lesson", STREAMS, ids=lambda lesson: lesson.name)
def test_a_lesson_comes_with_its_two_runs_and_what_it_printed(lesson, tmp_path):
    first, second, printed = bundled_runs(lesson, tmp_path)
    assert n_differences(first, second) == 1
    assert re.search(r"^   yes ", printed, re.MULTILINE) and not re.search("   NO |Warning", printed)
    assert printed.startswith(f"Recorded on {first.info.machine}.")
    headings = re.findall(r'print\("(\d\. [^"\\]+)', lesson.file(".py").read_text())
    assert [each for each in headings if each not in printed] == []


@pytest.mark.parametrize(
    "lesson", [each for each in STREAMS if each.number not in (2, 9)], ids=lambda lesson: lesson.name
)
def test_a_lessons_conclusion_holds_for_its_runs_and_not_the_other_way_round(lesson, tmp_path):
    first, second = map(Result, bundled_runs(lesson, tmp_path)[:2])
    claims = importlib.import_module(lesson.module).claims
    assert [claim for claim, holds in claims(first, second).items() if not holds] == []
    assert not all(claims(second, first).values())


@pytest.mark.parametrize(
    ("holds", "others", "warning"),
    [(True, 0.02, None), (False, 0.02, "contradict the page"), (True, 0.5, "busy. Other programs took 50%")],
)
def test_a_script_says_when_its_figures_cannot_be_trusted(holds, others, warning, monkeypatch, capsys):
    monkeypatch.setattr(conclusions, "_AT_START", conclusions._Ticks(1000, 300))
    monkeypatch.setattr(conclusions, "_ticks", lambda: conclusions._Ticks(1200, 300 + 200 * others))
    conclusions.conclude({"It is so.": holds})
    out = capsys.readouterr().out
    assert ("yes  It is so." if holds else "NO   It is so.") in out
    assert warning in out if warning else "Warning" not in out


def squeezed(code):
    return " ".join(code.split())


@pytest.mark.parametrize("lesson", STREAMS, ids=lambda lesson: lesson.name)
def test_quoted_code_is_in_a_file_that_the_page_links_to(lesson):
    files = [lesson.file(".md").parent / link for link in re.findall(r"\]\((\S+\.py)\)", lesson.page)]
    quotes = re.findall(r"```python\n(.*?)```", lesson.page, re.DOTALL)
    assert len(quotes) >= 3
    assert {"examples", lesson.folder} < {file.resolve().parent.name for file in files}  # and our engine
    for quote in quotes:
        assert any(squeezed(quote) in squeezed(file.read_text()) for file in files), quote


@pytest.mark.parametrize("lesson", LESSONS[:25], ids=lambda lesson: lesson.name)
def test_a_page_has_every_part_and_is_in_the_index(lesson):
    parts, headings = (
        ["Predict", "Run", "Look", "Why", "Exercise"],
        re.findall(r"^## (\w+)", lesson.page, re.MULTILINE),
    )
    assert [each for each in headings if each in parts] == parts
    assert len(lesson.hints) >= 2 and lesson.page.rindex("Hint") < lesson.page.rindex("<details>")
    diagrams = re.findall(r"```diagram\n(.*?)```", lesson.page, re.DOTALL)
    assert (
        diagrams and max(len(line) for each in diagrams for line in each.splitlines()) <= 71
    )  # at 80 columns
    assert "?" not in to_ascii("".join(diagrams).replace("?", ""))
    for ending in ("_starter.py", "_solution.py"):
        assert lessons_named_in(str(lesson.file(ending))) == [lesson]
    assert (
        f"{lesson.number}. [{lesson.title}]({lesson.folder}/{lesson.name}.md)"
        in (ROOT / "README.md").read_text()
    )


def test_the_first_twenty_lessons_keep_their_names_and_numbers():
    released = (
        "why_synchronize_looks_slow timing_a_kernel reading_too_early copies_that_block hidden_waits "
        "launch_bound running_ahead two_streams late_errors residual_add rms_norm matrix_vector tiled_matmul "
        "rope_and_cache flash_attention decode_attention fusion quantized_weights from_scratch "
        "reading_a_profile"
    )
    assert " ".join(find_lesson(str(number)).name for number in range(1, 21)) == released


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_a_pages_commands_need_no_checkout(lesson):
    """Only `run` finds an installed example by its path."""
    for command in "".join(re.findall(r"```sh\n(.*?)```", lesson.page, re.DOTALL)).splitlines():
        for path in re.findall(r"\S+/\S+", command):
            assert command.startswith("streamscope run ") and path.startswith("tutorials/examples/")
            assert (ROOT.parent / path).is_file()
        if command.startswith("python"):
            assert find_spec(command.removeprefix("python -m ").split()[0])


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
    assert (main(["learn", "3", "--answer", "0"]), "last is answer 2" in capsys.readouterr().err) == (2, True)
    assert (main(["learn", "nothing"]), "--list" in capsys.readouterr().err) == (2, True)
    assert (main(["learn", "glossary"]), capsys.readouterr().out[:10]) == (0, "# Glossary")
    assert main(["learn", "3", "--hint", "2"]) == 0
    assert capsys.readouterr().out == f"Hint 2 of 2: {LESSONS[2].hints[1]}\n"
    assert (main(["learn", "3", "--hint", "3"]), "hints 1 to 2" in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.name)
def test_a_piped_page_has_no_hint_or_answer_but_the_commands_that_print_them(lesson, capsys):
    assert main(["learn", str(lesson.number)]) == 0
    page = capsys.readouterr().out
    hidden = [each.partition("</details>")[0].strip() for each in lesson.page.split("</summary>")[1:]]
    commands = re.findall(r"`streamscope (learn \w+ --(?:hint|answer) \d)`", page)
    assert page.startswith(lesson.page.partition("<details>")[0]) and "_solution.py" not in page
    for text, command in zip(hidden, commands, strict=True):
        assert text not in page
        assert (main(command.split()), text in capsys.readouterr().out) == (0, True)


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
