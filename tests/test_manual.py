"""The README's example runs, and the manual names what is there."""

import inspect
import json
import re
import shlex
import shutil
import subprocess
from collections import Counter

import pytest
import torch

from streamscope.analysis.files import read_recording
from streamscope.cli.main import main
from streamscope.llama import Context
from streamscope.tutorials.catalog import LESSONS
from support import ROOT
from support.checkpoints import reference_logits, relative_error
from support.generation import ENGINE_ONLY
from support.server import server


def test_the_readmes_example_reads_the_logits_that_transformers_gives(
    real_model, monkeypatch, tmp_path, capsys
):
    monkeypatch.chdir(tmp_path)
    example = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    decode, get_logits_ith = Context.decode, Context.get_logits_ith
    tokens, logits_at = [], {}

    def noting_tokens(ctx, batch):
        tokens.extend(batch)
        decode(ctx, batch)

    def noting_logits(ctx, i):
        logits_at[len(tokens) - 1] = logits = get_logits_ith(ctx, i)
        return logits

    monkeypatch.setattr(Context, "decode", noting_tokens)
    monkeypatch.setattr(Context, "get_logits_ith", noting_logits)
    exec(example, {})
    assert "blue" in capsys.readouterr().out
    assert logits_at
    assert len(read_recording(tmp_path / "mine.jsonl").tracks[0].ops) > 300 * len(logits_at)
    ours, expected = torch.stack([*logits_at.values()]), reference_logits(real_model, tokens)[[*logits_at]]
    assert relative_error(ours, expected) < 0.02  # the example runs in bf16


@pytest.mark.full
def test_the_example_of_the_engine_answers(real_model, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.startswith("The capital of France is Paris.\n")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_readmes_curl_line_gets_an_answer(small):
    (line,) = re.findall(r"^curl .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    with server(small) as started:
        words = shlex.split(line.replace(":8000", f":{started.port}"))
        answer = json.loads(subprocess.check_output([*words, "--silent", "--noproxy", "*"]))
    assert answer["choices"][0]["message"]["content"] and answer["usage"]["completion_tokens"] <= 32


def test_the_course_has_the_lessons_that_the_readme_counts():
    counts = Counter(lesson.folder for lesson in LESSONS)
    assert counts == {"streams": 10, "writing_kernels": 10, "serving": 5, "projects": 2}


def help_of(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        main([*words, "--help"])
    return capsys.readouterr().out


def test_every_command_and_option_is_in_the_manual(capsys):
    page = (ROOT / "docs/commands.md").read_text()
    commands = re.findall(r"^    (\w+) ", help_of(capsys), re.MULTILINE)
    assert set(commands) == set(re.findall(r"`streamscope (\w+)", page))
    options = {each for command in commands for each in re.findall(r"--[\w-]+", help_of(capsys, command))}
    assert options - {"--help", "--output"} == set(re.findall(r"--\w[\w-]*", page))  # the page has -o


def test_every_keyword_and_method_of_context_is_in_the_manual():
    methods = [name for name in vars(Context) if not name.startswith("_") and name not in ENGINE_ONLY]
    page = (ROOT / "docs/api.md").read_text()
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", page, re.MULTILINE))
    assert {*methods, *inspect.signature(Context).parameters} - {"_switches"} <= set(
        re.findall(r"`(\w+)", first_cells)
    )


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_every_file_that_a_guide_names_is_there(page):
    paths = re.findall(r"`(\w+/[a-z_/]+\.py)`", (ROOT / "docs" / page).read_text())
    paths = [path for path in paths if (ROOT / path.split("/")[0]).is_dir()]  # the rest start further down
    assert len(paths) > 8
    assert [path for path in paths if not (ROOT / path).exists()] == []


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_every_link_leads_to_a_file_and_a_heading_that_are_there():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tutorials/**/*.md")]
    prose = {page: re.sub(r"`[^`\n]*`", "", without_code_blocks(page)) for page in pages}
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)]+)", prose[page])]
    assert sum("#" in link for _, link in links) > 20
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []
