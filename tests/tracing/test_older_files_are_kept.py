"""Nothing that we write costs an older file, and a recording that is not whole says so in every view."""

import gzip
import json
import stat
from zipfile import ZipFile

import pytest

from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report
from streamscope.cli.main import main
from streamscope.cli.spool import Spool
from streamscope.llama import Context, load
from streamscope.tracing import file as recording_file
from streamscope.tracing import records, wire
from streamscope.tracing.file import RecordingWriter
from streamscope.tracing.recording import Recording
from streamscope.visualizer import show
from streamscope.visualizer.bundled import FOLDER
from streamscope.visualizer.pages import screen
from streamscope.visualizer.scene import PAGES, Scene
from support import FORMATS, ROOT
from support.commands import streamscope
from support.profiles import training
from support.screens import after_keys, paused, text_of

OLD = (FORMATS / "version-2-script.jsonl").read_bytes()


def script_records():
    """Of a whole run with no race."""
    return [each for each in map(wire.decode, OLD.splitlines()[1:]) if type(each) is not records.Race]


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "run.jsonl").write_bytes(OLD)
    return path


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def test_the_older_file_stays_until_the_new_one_is_whole(old, tmp_path, monkeypatch):
    old.chmod(0o600)
    (tmp_path / "link").symlink_to(old)
    monkeypatch.chdir(tmp_path)
    with RecordingWriter(old.relative_to(tmp_path).with_name("link")) as writer:
        monkeypatch.chdir("/")
        writer.add(script_records())
        assert old.read_bytes() == OLD  # and if the process died now, this would be left:
        assert read_recording(tmp_path / "run.partial.jsonl").cut_because
    assert (writer.problem, names_in(tmp_path)) == (None, ["link", "run.jsonl"])
    new = read_recording(old)
    assert (new.races, new.cut_because, stat.S_IMODE(old.stat().st_mode)) == ([], None, 0o600)


def test_a_run_that_is_cut_replaces_neither_the_older_file_nor_what_a_crash_left(old, tmp_path):
    for ending in (records.CutShort("the script was killed"), records.Failed("no memory", 1)):
        with RecordingWriter(old) as writer:
            writer.add([*script_records(), ending])
    with pytest.raises(KeyboardInterrupt), RecordingWriter(old) as writer:
        writer.add(script_records())
        raise KeyboardInterrupt
    causes = [read_recording(tmp_path / f"run.partial{n}.jsonl").cut_because for n in ("", "-2", "-3")]
    assert causes == ["the script was killed", "the run failed", "the run was interrupted"]
    assert (old.read_bytes(), "run.partial-3.jsonl" in writer.problem) == (OLD, True)


def test_a_file_that_the_program_removes_or_takes_for_itself(old, tmp_path):
    with RecordingWriter(tmp_path / "new") as writer:
        writer.add(script_records())
        (tmp_path / "new").unlink()
    assert "was removed" in writer.problem
    with RecordingWriter(old) as writer:
        writer.add(script_records())
        old.write_text("results")
    assert (old.read_text(), "run.partial.jsonl" in writer.problem) == ("results", True)


@pytest.mark.parametrize(
    ("source", "code", "left"),
    [
        ("import torch, a_module_that_is_missing", 1, []),
        ("print('usage')", 1, []),
        (
            "import os, time, torch\ntorch.ones(1, device='cuda').item()\n"
            "while b'Enqueued' not in open(__file__[:-9] + 'run.partial.jsonl', 'rb').read():\n"
            "    time.sleep(0.05)\nos._exit(0)",
            1,
            ["run.partial.jsonl"],
        ),
    ],
    ids=["never starts", "never uses the device", "leaves at once"],
)
def test_a_script_that_does_not_end_well_keeps_the_older_file(old, tmp_path, source, code, left):
    (tmp_path / "script.py").write_text(source)
    result = streamscope("run", "--device", "cpu", "--trace", old, tmp_path / "script.py")
    assert (result.returncode, old.read_bytes()) == (code, OLD)
    assert names_in(tmp_path) == ["run.jsonl", *left, "script.py"]
    assert "The older file is kept" in result.stderr
    assert ("No race" in result.stdout) == ("usage" in source)


def test_a_context_whose_recording_is_not_whole_raises(small, old, tmp_path, monkeypatch):
    model = load(small, "cpu")
    with pytest.raises(ValueError, match="empty"), Context(model, trace=old) as ctx:
        ctx.decode([])
    assert names_in(tmp_path) == ["run.jsonl"]
    with pytest.raises(OSError, match="its limit of 0 B"), Context(model, trace=old) as ctx:
        monkeypatch.setattr(recording_file, "LARGEST_FILE", 0)
        ctx.decode([5])
    assert old.read_bytes() == OLD


def test_a_script_that_is_saved_from_the_screen_before_its_end(tmp_path):
    with Spool() as spool:
        spool.add(script_records())
        assert spool.save(tmp_path / "whole") is None
        assert "cut short" in spool.save(tmp_path / "part", "the script had not ended")
    causes = [read_recording(tmp_path / name).cut_because for name in ("whole", "part")]
    assert causes == [None, "the script had not ended"]


def test_a_file_is_known_to_be_cut_wherever_the_cut_is(tmp_path):
    content, path = (FORMATS / "version-3-program.jsonl").read_bytes(), tmp_path / "cut"
    for end in [i for i, byte in enumerate(content) if byte == ord("\n")][1:-1]:
        for length in (end - 1, end + 1):
            path.write_bytes(content[:length])
            assert read_recording(path).cut_because


def test_what_comes_with_streamscope_is_whole_and_names_no_folder(tmp_path):
    paths = [*FOLDER.iterdir(), *FORMATS.glob("version-[12]*.jsonl")]
    for archive in (ROOT / "tutorials/recordings").glob("*.zip"):
        with ZipFile(archive) as packed:
            packed.extractall(tmp_path / archive.stem)
    for path in [*paths, *tmp_path.glob("*/*")]:
        assert not any(folder in path.read_text() for folder in ("/home/", "/root/", "/tmp/", str(ROOT))), (
            path
        )
        assert path.suffix == ".txt" or not read_recording(path).cut_because, path


@pytest.fixture(params=["version-3", "version-2-script"])
def cut(request, tmp_path):
    lines = (FORMATS / f"{request.param}.jsonl").read_bytes().splitlines(keepends=True)
    (path := tmp_path / "part").write_bytes(b"".join(lines[: 2 * len(lines) // 3]))
    return path


def test_every_report_says_that_it_is_cut(cut, capsys):
    for words in (["report"], ["report", "--token", "1"], ["replay"], ["replay", "--hide-verdicts"]):
        assert main([*words, str(cut)]) == 0
        text = capsys.readouterr().out
        assert text.startswith("This recording is cut short") and "No race" not in text
    assert report(read_recording(cut))["cut_short"] == "the file ends before the run did"


def test_every_page_says_that_it_is_cut(cut):
    scene = paused(read_recording(cut))
    for scene.page in PAGES:
        for size in [(60, 18), (200, 50)]:
            assert "cut short" in text_of(screen.draw(scene, *size))[0]
    assert scene.recording.tokens or "cut short" in show(cut).svg


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("{} -o a.json", "the recording is cut short"),
        ("{} -o a.html --page profile", "cut short"),
        ("{} -o a.cast --page waits", "cut short"),
        ("{} -o a.svg --timeline", "cut short"),
        ("never {} -o a.svg", "B cut short"),
        ("{} never -o a.svg --timeline --size 60x13", "A cut short"),
    ],
)
def test_every_export_says_that_it_is_cut(cut, tmp_path, monkeypatch, capsys, words, phrase):
    monkeypatch.chdir(tmp_path)
    assert main(["export", *words.format(cut.name).split()]) == 0
    assert phrase in next(tmp_path.glob("a.*")).read_text()
    assert "part is cut short" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ([], "No race was found"),
        ([records.Unchecked("An address was taken.")], "An address was taken"),
        ([records.CutShort("the script was interrupted")], "not followed to its end"),
    ],
)
def test_no_race_is_said_only_after_a_whole_check(tmp_path, capsys, more, said):
    with RecordingWriter(path := tmp_path / "run") as writer:
        writer.add([*script_records(), *more])
    assert main(["report", str(path)]) == 0
    texts = [capsys.readouterr().out, after_keys("e", paused(path), size=(200, 50))]
    texts += [after_keys("5", paused(path), size=(200, 50))] * bool(more)
    assert all(said in text and ("No race" in text) == (not more) for text in texts)
    assert len(report(read_recording(path))["overall"]["unchecked"]) == len(more)


def test_a_script_that_still_runs_has_no_verdict_on_races():
    scene = Scene(Recording(script_records()[:12]), is_live=True, is_live_script=True)
    assert scene.race_verdict == "There is no race so far."


def test_export_replaces_its_own_files_and_no_input(tmp_path):
    trace = json.loads(training(1).save(tmp_path / "out.json").read_text())
    texts = [json.dumps(trace["traceEvents"]), " " * 100_000 + json.dumps(trace), json.dumps(trace)[:500]]
    texts += [OLD.decode(), '{"model_type": "llama"}']
    contents = [text.encode(form) for text in texts for form in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")]
    for out in (tmp_path / "out.json", tmp_path / "out.cast"):
        for content in [*contents, gzip.compress(contents[0]), b"SQLite format 3\0"]:
            out.write_bytes(content)
            assert (main(["export", "never", "-o", str(out)]), out.read_bytes()) == (2, content)
        out.unlink()
        words = ["export", str(FORMATS / "version-2-script.jsonl"), "-o", str(out)]
        assert main(words) == main(words) == 0
