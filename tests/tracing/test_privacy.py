"""A recording, an export and our own output name no user, and hold no source that did not use the device."""

import re
import subprocess
import textwrap

import pytest

from streamscope.analysis.files import read_recording
from streamscope.cli.main import main
from streamscope.tracing.host_loop import source_around
from streamscope.tracing.privacy import SourceFilter
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Printed, Race
from streamscope.visualizer.scene import PAGES
from support import FORMATS
from support.commands import COMMAND

MODULE = """\
API_KEY = "SECRET"
import torch
class Data:
    token = "SECRET"
    def load(self):
        password = "SECRET"
        return torch.ones(8, device="cuda")
def log_in(key):
    raise PermissionError("refused")
"""
SCRIPT = """\
import logging, os, sys, warnings, torch
import settings
if __name__ == "__main__":
    key = "SECRET"
    warnings.warn("the rate is high" or "SECRET")
    print(os.path.dirname(__file__), os.path.expanduser("~/notes"), "x" * 5000, file=sys.stderr)
    print("in", __file__, file=sys.stderr)
    for _ in range(2):
        with torch.cuda.nvtx.range("/data/alice/shard"):
            settings.Data().load().sum().item()
    try:
        settings.log_in("SECRET")
    except OSError:
        logging.exception("no")
    settings.log_in("SECRET")
"""


def everything_made_of(recording, folder, capsys):
    for page in PAGES:
        main(
            ["export", str(recording), "-o", str(folder / f"{page}.svg"), "--page", page, "--size", "200x90"]
        )
    for name in ("out.html", "out.json"):
        assert main(["export", str(recording), "-o", str(folder / name)]) == 0
    capsys.readouterr()
    assert main(["report", str(recording)]) == main(["report", "--json", str(recording)]) == 0
    return capsys.readouterr().out + "".join(path.read_text() for path in folder.glob("*.[shj][vts]*"))


def test_a_scripts_recording(tmp_path, monkeypatch, capsys):
    (project := tmp_path / "alice" / "my project").mkdir(parents=True)
    (project / "settings.py").write_text(MODULE)
    (project / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("HOME", str(project.parent))
    words = ["run", "--device", "cpu", "--trace", "run", project / "train.py", "--key", "SECRET"]
    run = subprocess.run([*COMMAND, *words], cwd=tmp_path, capture_output=True, text=True)
    assert (
        'File "~/my project/train.py", line 15' in run.stderr
        and "~/my project/train.py:5: User" in run.stderr
    )
    made = (
        (tmp_path / "run").read_text() + run.stdout + everything_made_of(tmp_path / "run", tmp_path, capsys)
    )
    assert [word for word in ("SECRET", "alice", str(tmp_path)) if word in made] == []
    recording = read_recording(tmp_path / "run")
    kept = {name: sorted(lines) for name, lines in recording.excerpts.items()}
    assert kept == {"settings.py": [3, 5, 7], "train.py": [3, 8, 9, 10]}
    printed = "".join(each.text for each in recording.printed)
    assert "the rate is high" in printed and printed.count("PermissionError: refused") == 2


def test_an_older_recording_is_shown_and_exported_without_them(tmp_path, capsys):
    content = (FORMATS / "version-2-script.jsonl").read_text()
    content = content.replace("import torch", "KEY = 'SECRET'").replace("too early:", "/home/alice/x/a.py")
    content = content.replace('"model":"early_read.py"', '"model":"/scratch/alice/early_read.py"')
    (tmp_path / "old").write_text(content)
    made = everything_made_of(tmp_path / "old", tmp_path, capsys)
    assert ("SECRET" in made, "alice" in made, ".../a.py" in made, "ones @ ones" in made) == (
        False,
        False,
        True,
        True,
    )


def test_a_models_folder(small, tmp_path, monkeypatch, capsys):
    (tmp_path / "alice").mkdir()
    (model := tmp_path / "alice" / "my model").symlink_to(small)
    words = [
        "Hi",
        "--model",
        str(model),
        "--device",
        "cpu",
        "--max-tokens",
        "2",
        "--trace",
        str(tmp_path / "run"),
    ]
    assert main(["watch", *words]) == 0
    made = capsys.readouterr().out + (tmp_path / "run").read_text()
    assert ("alice" in made, ".../my model" in made) == (False, True)
    monkeypatch.setenv("HOME", str(model.parent))
    assert main(["report", str(model.parent / "missing")]) == 2
    assert "cannot read ~/missing" in capsys.readouterr().err


BLOCKS = (
    """\
try:
    secret = 1
except OSError:
    x = f(
        1,
    )
match x:
    case 1:
        secret = 2
    case 2:
        f()
while f(
):
    secret = 3
table = {
    "secret": 4,"""
    + "\n" * 12
    + """\
    "x": f(),
}"""
)


@pytest.mark.parametrize(
    ("line", "kept"), [(5, [1, 3, 4, 5, 6]), (11, [7, 11]), (12, [12, 13]), (28, [15, *range(18, 30)])]
)
def test_a_statement_is_kept_with_the_headings_above_it(line, kept):
    recording = Recording(SourceFilter({"a.py": BLOCKS.split("\n")}).excerpts([f"a.py:{line}"]))
    assert sorted(recording.excerpts["a.py"]) == kept


def test_a_context_shows_only_its_function_or_its_loop(tmp_path):
    source = """\
        class Bot:
            key = "SECRET"
            async def answer(self):
                ctx.decode([1])
        if __name__ == "__main__":
            key = "SECRET"
            ctx.decode([1])
            for _ in range(3):
                ctx.decode([2])
    """
    (path := tmp_path / "bot.py").write_text(textwrap.dedent(source))
    assert [source_around(str(path), line).lines for line in (4, 7, 9)] == [
        ["def answer(self):", "    ctx.decode([1])"],
        ["ctx.decode([1])"],
        ["for _ in range(3):", "    ctx.decode([2])"],
    ]


def test_comments_and_tracebacks_in_any_pieces_are_left_out():
    lines = ["if x.sum() > 0:", "    # SECRET", "    pass"]
    traceback = 'Traceback:\n  File "a.py", line 1, in f\n    f("SECRET")\n    ^^^\nError: no\n    indented\n'
    pieces = [*re.split("(\n)", traceback), repr(traceback)]
    kept = list(
        SourceFilter({"a.py": lines})(
            [Race("a.py:1", "a.py:1", 0, 0, ""), *(Printed(0, each) for each in pieces)]
        )
    )
    assert kept[0].lines == [(1, lines[0])]
    wanted = traceback.replace('    f("SECRET")\n    ^^^\n', "")
    assert "".join(each.text for each in kept[2:]) == wanted + repr(wanted)
