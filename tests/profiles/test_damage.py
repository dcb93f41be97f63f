"""One bad event costs at most that event, with a note. The invalid JSON here is what the profiler writes."""

import json
import random
import re
import sqlite3
from contextlib import closing

import pytest

from streamscope.analysis.files import read_recording
from streamscope.analysis.overall import overall
from streamscope.analysis.report import report
from streamscope.tracing.file import RecordingError
from support.profiles import training

LAYOUTS = {
    "as written": lambda text: text,
    "indented": lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n"),
    "only events": lambda text: json.dumps(json.loads(text)["traceEvents"]),
}


def opened(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    return read_recording(tmp_path / "trace")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("written", "file"),
    [
        ('{"size": 3}', '{"size": 3}'),
        ('{"name": "a"}, {"name": "b"}]', '{"name": "a"}, {"name": "b"}]'),
        ('5" disk.py', '5" disk.py'),
        (r"src\data\utils.py", "src/data/utils.py"),
    ],
)
def test_a_name_that_was_not_escaped_is_kept(tmp_path, layout, written, file):
    text = LAYOUTS[layout](training().as_text())
    expected = overall(opened(tmp_path, text))
    found = overall(opened(tmp_path, text.replace("train.py", written)))
    assert [wait["where"] for wait in found["waits"]] == [f"{file}:12"] * 2
    assert all(found[name] == expected[name] for name in expected.keys() - {"waits", "notes"})
    assert found["notes"][0].startswith("The JSON of 3 events is invalid")


def test_backslashes_that_json_happens_to_accept_are_slashes_too(tmp_path):
    text = training().as_text().replace("torch/_tensor.py", r"torch\nn\functional.py")
    wait = overall(opened(tmp_path, text))["waits"][0]
    assert wait["where"] == "train.py:12"
    assert "__float__ (torch/nn/functional.py:900)" in wait["longest"]["stack"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "field",
    [
        '"memory bandwidth (GB/s)": inf,',
        '"est. achieved occupancy %": -nan,',
        '"Process Group Description": ,',
        '"Process Group Name": default_pg,',
        '"Process Group Ranks": ""[0, 1]"",',
        '"Input Dims": [[2, 3], ...],',
        '"hints": [{"name": "a"}, {"name": \'b\'}],',
        ",",
        pytest.param('"deep": ' + "[" * 5_000 + "]" * 5_000 + ",", id="deep"),
    ],
)
def test_a_bad_value_among_the_arguments_changes_no_figure(tmp_path, layout, field):
    text = LAYOUTS[layout](training(1).as_text())
    expected = report(opened(tmp_path, text))
    found = report(opened(tmp_path, text.replace('"stream":', f'{field} "stream":')))
    assert found["overall"]["notes"].pop(0).startswith("The JSON of 22 events is invalid")
    assert found == expected


def test_a_trace_that_python_saved_with_sorted_keys_and_infinity_is_read(tmp_path):
    trace = json.loads(text := training(1).as_text())
    for event in trace["traceEvents"]:
        event["args"]["rate"] = float("inf")
    expected, found = (report(opened(tmp_path, each)) for each in (text, json.dumps(trace, sort_keys=True)))
    assert "is invalid" in found["overall"]["notes"].pop(0)
    assert found == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"displayTimeUnit"', '"experiment": my run, "tag": , "displayTimeUnit"'),
        ("\n]}", '\n], "distributedInfo": {"rank": , "pg_config": [{"pg_name": "0"}]}}'),
        ("\n]}", '\n], "INFO": ["event "event_id": 64"], "traceName": "C:\\Users\\a.json"}'),
        ("\n]}", ",\n]}"),
        ("},\n", "}\n"),
        ("},\n", "},,\n"),
    ],
)
def test_damage_outside_the_events_costs_nothing(tmp_path, old, new):
    text = training(1).as_text()
    assert report(opened(tmp_path, text.replace(old, new))) == report(opened(tmp_path, text))


@pytest.mark.parametrize("duration", ["", "inf", "-nan", "null", "-1", "4e17", "1e15", "4x0", '"long"'])
def test_an_event_with_no_sound_time_is_left_out(tmp_path, duration):
    text = training().as_text().replace('"dur": 400}', f'"dur": {duration}}}', 1)
    figures = overall(opened(tmp_path, text))
    assert (figures["kernels"], figures["busy_ns"]) == (62, 3 * 8_102_000 - 400_000)
    assert figures["notes"][0].startswith("Left out as damaged: 1 event")


@pytest.mark.parametrize("change", ["end = NULL", "streamId = NULL", "start = 'x'", "end = 1 << 61"])
def test_a_bad_row_of_a_database_is_left_out(tmp_path, change):
    path = training().save(tmp_path / "run", "nsight")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET {change} WHERE rowid = 5")
    figures = overall(read_recording(path))
    assert figures["kernels"] == 62
    assert figures["notes"][0].startswith("Left out as damaged: 1 event")


def test_a_stray_character_anywhere_in_an_event_costs_at_most_that_event(tmp_path):
    text, chance = training(1).as_text(), random.Random(0)
    for _ in range(300):
        i = chance.randrange(text.index('{"ph"'), text.rindex('{"ph"'))
        damaged = text[:i] + chance.choice('"\\{}[],:') + text[i + chance.randrange(2) :]
        figures = overall(opened(tmp_path, damaged))
        assert figures["kernels"] + figures["copies"] >= 21, damaged[i - 80 : i + 80]


def test_a_file_that_is_both_invalid_and_cut_short_is_refused(tmp_path):
    text = training().as_text().replace("train.py", 'a"b')
    with pytest.raises(RecordingError, match="is cut short"):
        opened(tmp_path, text[:-300])


@pytest.mark.parametrize("key", ["pid", "tid"])
def test_a_call_with_a_blank_owner_costs_only_itself(tmp_path, key):
    text = training().as_text()
    damaged = re.sub(rf'("cudaLaunchKernel".*?"{key}":) *\d+', r"\1 ", text, count=1)
    expected, found = (overall(opened(tmp_path, each)) for each in (text, damaged))
    assert found["without_launch"] == expected["without_launch"] + 1
    assert all(found[name] == expected[name] for name in ("threads", "kernels", "busy_ns"))
