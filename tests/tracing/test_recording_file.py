"""The recording as a file: what it holds, and what happens when it is cut short, wrong or in the way."""

import json
import random
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args

import pytest

from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report, summary
from streamscope.cli.main import main
from streamscope.tracing import file as recording_file
from streamscope.tracing import wire
from streamscope.tracing.file import VERSION, RecordingError
from streamscope.tracing.records import Failed, Record
from streamscope.visualizer.export.chrome import chrome_trace
from support import FORMATS, ROOT
from support.commands import COMMAND
from support.recordings import assert_possible, damaged, opened


@pytest.fixture
def trace(small, capsys):
    def run(path, *arguments):
        words = ["generate", "Hi", "--json", "--model", small, "--device", "cpu", "--trace", path, *arguments]
        code, output = main([*map(str, words), "--ignore-eos"]), capsys.readouterr()
        return json.loads(output.out) if code == 0 else code, output.err

    return run


def test_it_holds_what_a_replay_needs(trace, tmp_path):
    result, _ = trace(tmp_path / "run", "--max-tokens", 3, "--fuse")
    recording = opened(tmp_path / "run")
    assert [token.id for token in recording.tokens] == result["tokens"]
    assert all(len(token.candidates) == 5 for token in recording.tokens)
    assert (recording.switches[0].switches["fuse"], recording.info.bandwidth > 0) == (True, True)
    lines = {
        span.name: recording.loops[0].lines[span.line] for span in recording.spans_begun() if not span.parent
    }
    assert lines.keys() == {"decode", "get_logits_ith", "sample"}
    assert all(f"{name}(" in line for name, line in lines.items())
    file, line = report(recording)["overall"]["waits"][0]["where"].split(":")
    assert "get_logits_ith(" in (ROOT / "llama" / file).read_text().splitlines()[int(line) - 1]
    for info in (op.info for op in recording.ops_enqueued() if op.info.kernel):
        listings = recording.code[info.variant].listings
        assert f"def {info.kernel}(" in listings["Triton"]
        assert f"tt.func public @{info.kernel}" in listings["IR"]
        assert "const char *program(" in listings["C"]
        assert str(Path.cwd()) not in "".join(listings.values())


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_every_version_opens_whole(version):
    recording = opened(FORMATS / f"version-{version}.jsonl")
    expected = json.loads((FORMATS / f"version-{version}.expected.json").read_text())
    figures = report(recording)
    assert figures["cut_short"] is None
    assert [[token["id"], token["duration_ns"], token["read"]] for token in figures["tokens"]] == expected[
        "tokens"
    ]
    assert [len(track.ends) for track in recording.tracks] == expected["operations"]
    assert (len(recording.spans_begun()), figures["fault"]["reported_by"]) == (
        expected["calls"],
        expected["fault"],
    )


def test_the_newest_file_has_every_record_and_is_still_what_we_would_write():
    paths = FORMATS.glob(f"version-{VERSION}*.jsonl")
    lines = [line for path in paths for line in path.read_bytes().splitlines()[1:]]
    assert {json.loads(line)["type"] for line in lines} == {each.__name__ for each in get_args(Record)} - {
        "SourceFile"
    }
    assert [json.loads(wire.encode([wire.decode(line)])) for line in lines] == list(map(json.loads, lines))


def test_a_saved_run_with_no_tokens_opens_whole():
    overall = report(read_recording(FORMATS / "version-2-program.jsonl"))["overall"]
    assert (overall["kernels"], overall["threads"], overall["without_launch"]) == (44, 2, 1)
    assert [(wait["where"], wait["not_in_file_ns"]) for wait in overall["waits"]] == [
        *[("train.py:12", 0), (None, 4_000_000), ("train.py:12", 0)]
    ]


def test_a_saved_script_opens_with_its_source_and_its_race():
    recording = read_recording(FORMATS / "version-2-script.jsonl")
    (race,) = report(recording)["overall"]["races"]
    assert (race["first"], race["second"]) == ("early_read.py:9", "early_read.py:10")
    assert "import torch" in recording.sources["early_read.py"]


def test_version_1_gets_the_fields_that_it_only_had_as_names():
    recording = read_recording(FORMATS / "version-1.jsonl")
    assert {(span.name, span.kind) for span in recording.spans_begun()} == {
        *[
            ("decode", "enqueue"),
            ("sample", "sample"),
            ("pageable copy", "pageable copy"),
            ("get_logits_ith", "other"),
        ],
        *[("synchronize", "wait"), ("event.synchronize", "wait"), ("token.wait", "other")],
    }
    assert {(track.name, track.kind) for track in recording.tracks} == {
        *[("stream", "compute"), ("stage 1", "stage"), ("stage 2", "stage"), ("copy", "copy")]
    }
    families = {info.kernel_name: info.family for info in recording.table}
    assert [families[name] for name in ("matvec", "split_attention", "add")] == [
        "product",
        "attention",
        "small",
    ]
    assert {loop.name for loop in recording.loops} == {"sample_on_host", "run_ahead"}
    assert report(recording) == report(read_recording(FORMATS / "version-2.jsonl"))


def test_text_that_is_no_unicode_survives():
    failure = Failed("cannot read caf\udce9: \\ud800 😀", 2)
    assert (wire.decode(line := wire.encode([failure])), line.isascii()) == (failure, True)


def use_fully(recording):
    figures = report(recording)
    json.dumps(figures, allow_nan=False)
    list(chrome_trace(recording))
    return full_report(figures), summary(figures)


def test_a_file_cut_anywhere_opens_up_to_its_last_whole_record(tmp_path):
    content, path = (FORMATS / "version-1.jsonl").read_bytes(), tmp_path / "cut"
    ends = [i + 1 for i, byte in enumerate(content) if byte == ord("\n")]
    for length in [*ends[::3], *random.Random(0).sample(range(ends[0], len(content)), 30)]:
        path.write_bytes(content[:length])
        recording = read_recording(path)
        whole = content[: length + 1].rpartition(b"\n")[0]
        assert len(recording.tokens) == whole.count(b'{"type":"Token"')
        assert all(use_fully(recording))


def test_a_killed_run_leaves_what_it_had_done(small, tmp_path):
    arguments = [
        "generate",
        "1",
        "--model",
        small,
        "--random-weights",
        "--device",
        "cpu",
        "--host-work",
        "20",
    ]
    with subprocess.Popen(
        [*COMMAND, *arguments, "--trace", tmp_path / "run"], stdout=subprocess.PIPE
    ) as process:
        printed = process.stdout.read(60).split()
        process.send_signal(signal.SIGKILL)
    recording = opened(tmp_path / "run")
    assert recording.cut_because and not recording.stops
    assert [token.id for token in recording.tokens[:8]] == list(map(int, printed[:8]))


def test_a_damaged_file_gives_our_own_error_or_opens(tmp_path):
    lines, path, n_refused = (FORMATS / "version-1.jsonl").read_text().splitlines(), tmp_path / "damaged", 0
    for seed in range(300):
        chance, changed = random.Random(seed), list(lines)
        i = chance.randrange(len(lines))
        changed[i : i + 1] = chance.choice(
            [[], [lines[i]] * 2, *[[json.dumps(damaged(json.loads(lines[i]), chance))]] * 6]
        )
        path.write_text("\n".join(changed) + "\n")
        n_refused += 1
        with suppress(RecordingError):
            assert "\x1b" not in "".join(use_fully(read_recording(path)))
            n_refused -= 1
    assert 50 < n_refused < 280


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a streamscope recording"),
        (b"\x80\x04cos\nsystem\n", "not a streamscope recording"),
        (b'{"traceEvents": []}\n', "not a streamscope recording"),
        (b'{"format": "streamscope", "version": 99}\n', "version 99.*Upgrade"),
        (recording_file.HEADER + b'{"type": "Horizon"}\n', "damaged at line 2"),
        (recording_file.HEADER + b"[" * 100_000 + b"\n", "damaged at line 2"),
    ],
    ids=range(6),
)
def test_a_wrong_file_is_refused(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(RecordingError, match=message):
        read_recording(tmp_path / "file")


def test_a_file_past_the_limit_is_refused_and_never_written(trace, tmp_path, monkeypatch):
    path = tmp_path / "run"
    trace(path, "--max-tokens", 60)
    monkeypatch.setattr(recording_file, "LARGEST_FILE", path.stat().st_size - 20_000)
    with pytest.raises(RecordingError, match="a recording is at most"):
        read_recording(path)
    before = path.read_bytes()
    code, message = trace(path, "--max-tokens", 60)
    assert (code, "ends at its limit" in message, path.read_bytes()) == (1, True, before)
    assert "ends at its limit" in opened(tmp_path / "run.partial").cut_because


def test_only_a_recording_is_overwritten_and_only_by_a_run_that_starts(trace, tmp_path):
    notes, old = tmp_path / "notes", tmp_path / "old"
    notes.write_text("mine")
    for path, message in [
        (notes, "not a recording"),
        (tmp_path, "not a recording"),
        (notes / "x", "no folder"),
    ]:
        code, error = trace(path)
        assert (code, message in error) == (2, True)
    assert notes.read_text() == "mine"
    trace(old, "--max-tokens", 2)
    assert trace(old, "--stages", 9)[0] == trace(tmp_path / "new", "--stages", 9)[0] == 2
    assert (len(opened(old).tokens), (tmp_path / "new").exists()) == (2, False)
    trace(old, "--max-tokens", 3)
    assert len(opened(old).tokens) == 3


def test_report_and_export_need_neither_torch_nor_triton(tmp_path):
    code = "import sys; sys.modules.update(torch=None, triton=None); import streamscope.cli.__main__"
    for arguments in (["report"], ["report", "--json"], ["export", "-o", tmp_path / "out.json"]):
        subprocess.run([sys.executable, "-c", code, *arguments, FORMATS / "version-1.jsonl"], check=True)
    assert json.loads((tmp_path / "out.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("array", "change", "message"),
    [("starts", -(10**9), "before its enqueue"), ("ends", 10**9, "overlap")],
)
def test_the_check_for_impossible_times_can_fail(array, change, message):
    recording = read_recording(FORMATS / "version-1.jsonl")
    getattr(recording.tracks[0], array)[5] += change
    with pytest.raises(AssertionError, match=message):
        assert_possible(recording)


def test_the_check_notices_a_wait_that_ends_early():
    recording = read_recording(FORMATS / "version-1.jsonl")
    next(span for span in recording.spans_begun() if span.awaited).end = 0
    with pytest.raises(AssertionError, match="a wait ends before"):
        assert_possible(recording)
