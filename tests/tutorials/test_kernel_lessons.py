"""The kernel lessons: their scripts run, and their pages quote what is there."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from streamscope.runtime.plain_launch import captured_launches
from streamscope.tutorials import timing, writing_kernels
from streamscope.tutorials.checker.exercises import EXERCISES

FOLDER = Path(writing_kernels.__file__).resolve().parent
LESSONS = [exercise.lesson for exercise in EXERCISES if exercise.lesson != "paged_attention"]


def blocks(lesson, language):
    return re.findall(rf"```{language}\n(.*?)```", (FOLDER / f"{lesson}.md").read_text(), re.DOTALL)


def columns(output):
    """Of the lines that are only numbers."""
    rows = [line.split() for line in output.splitlines() if re.fullmatch(r"[-+e\d. ]+", line)]
    return [list(map(float, column)) for column in zip(*rows, strict=True)]


def test_every_page_has_an_exercise():
    assert sorted(page.stem for page in FOLDER.glob("*.md") if page.stem != "README") == sorted(LESSONS)


@pytest.mark.parametrize("lesson", LESSONS)
def test_the_page_has_its_parts_and_quotes_its_source(lesson):
    page = (FOLDER / f"{lesson}.md").read_text()
    assert page.startswith("# ")
    assert re.findall(r"^## (.*)", page, re.MULTILINE) == [
        "Predict",
        "Run",
        "Look",
        "Why",
        "Exercise",
        "The real kernel",
    ]
    assert "../../kernels/" in page.rpartition("## ")[2]

    sources = [" ".join((FOLDER / f"{lesson}{end}.py").read_text().split()) for end in ("", "_solution")]
    quotes = blocks(lesson, "python")
    assert len(quotes) >= 2
    assert [quote for quote in quotes if not any(" ".join(quote.split()) in each for each in sources)] == []


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pages show what the cpu device prints")
@pytest.mark.parametrize("lesson", LESSONS)
def test_the_script_shows_what_the_page_says(lesson, capsys, monkeypatch):
    """All but the times, which a busy machine would spoil."""
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    with captured_launches():  # its end puts Triton back as it was
        runpy.run_path(str(FOLDER / f"{lesson}.py"), run_name="__main__")
    output = capsys.readouterr().out
    for shown in blocks(lesson, "text"):
        assert shown in output

    match lesson:
        case "residual_add":
            assert "a store outside out_ptr, in program (2, 0, 0): offset 10, and it has 10" in output
        case "matrix_vector":
            assert re.findall(r"^[fb].{17} +\d+ +([\d.]+)", output, re.MULTILINE) == ["0.50", "0.25", "1.00"]
        case "tiled_matmul":
            _, loads, *_, errors = columns(output)
            assert (loads[0], loads[-1]) == (128, 2)
            assert max(errors) < 1e-5
        case "decode_attention":
            *_, averaged, corrected = columns(output)
            assert averaged[0] == 0 < averaged[1] < averaged[2] < averaged[3]
            assert corrected == [0] * 4
        case "fusion":
            apart, fused = re.findall(r"(\d+) launches, ([\d.]+) MB", output)
            assert 0.4 < int(fused[0]) / int(apart[0]) < 0.6
            assert 0.99 < float(fused[1]) / float(apart[1]) < 1
            assert "largest difference: 0\n" in output
        case _:
            assert blocks(lesson, "text")
