"""`report` and `export`: exact figures on a recording made by hand, and consistent ones on real runs."""

import json
import math
from collections import defaultdict

import pytest
from msgspec import structs

from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report
from streamscope.cli.main import main
from streamscope.tracing import records as r
from streamscope.tracing.recording import Recording
from streamscope.visualizer.bundled import BUNDLED, bundled_path
from streamscope.visualizer.export.chrome import chrome_trace
from support import FORMATS
from support.devices import held_up, on
from support.generation import answered, chat_on
from support.operations import adding, filled
from support.recordings import recorded

SAMPLE = FORMATS / "version-1.jsonl"
INFO = r.RunInfo("model", "float32", "cpu", "machine", "software", "2026-01-01", 1, 20.0, "", [])


def by_hand(enqueued=(10, 20, 30), times=(15, 100, 104, 904, 904, 924), work=None):
    """One token of 1000 ns: decode, perhaps other work, a wait until 940, and sampling."""
    returned = enqueued[-1] + 10
    calls = [(5, r.Call("decode", kind="enqueue")), (returned, None)]
    calls += [(returned, r.Call("other_work", kind="work")), (work, None)] if work else []
    waiting = work or returned + 10
    calls += [
        (waiting, r.Call("get_logits_ith")),
        (waiting, r.Call("synchronize", None, (r.Place(0, 3),), "wait")),
    ]
    calls += [(940, None), (950, None), (950, r.Call("sample", kind="sample")), (990, None)]
    table = [
        r.OpInfo("kernel", "norm", 0, "rmsnorm_kernel", bytes=70, bytes_per_position=10),
        r.OpInfo("kernel", "head", None, "matvec_kernel", bytes=8000, flops=4000),
        r.OpInfo("download", "logits", bytes=40),
    ]
    costs = [b - a for a, b in zip(enqueued, [*enqueued[1:], returned], strict=True)]
    return Recording(
        [
            *(INFO, r.StreamOpened("stream"), r.OpTable(table), r.StepBegan(0, 11), r.Pass(6, 10, 1)),
            *(r.Enqueued(0, [0, 1, 2], list(enqueued), costs), r.Finished(0, list(times))),
            r.Calls([time for time, _ in calls], [call for _, call in calls]),
            *(r.Read(945, "fresh", 11), r.Token(995, 7, "x", []), r.Stopped(1000, "length"), r.Horizon(1000)),
        ]
    )


def test_the_collectors_time_is_a_cause_of_idleness():
    recording = by_hand()
    before = report(recording)["decode"]["device"]["idle_ns"]
    recording.add(r.Collected(500, 960))
    after = report(recording)["decode"]["device"]["idle_ns"]
    assert (after["tracing held up the run"], sum(after.values())) == (960 - 924, sum(before.values()))


def between_events(cost, start_after, duration, period):
    """A token of 100 launches, timed by events that cost the host 1 µs and the device 2 µs. All is in µs."""
    launches = [1000 * period * i for i in range(100)]
    times = [time + 1000 * after for time in launches for after in (start_after, start_after + duration)]
    end = max(times[-1], launches[-1] + 1000 * cost)
    return report(
        Recording(
            [
                structs.replace(INFO, device="cuda", event_cost=r.EventCost(1000, 2000)),
                *(r.StreamOpened("stream"), r.OpTable([r.OpInfo("kernel", "add", 0, "add_kernel")])),
                *(r.StepBegan(0, 11), r.Pass(0, 10, 1)),
                *(r.Enqueued(0, [0] * 100, launches, [1000 * cost] * 100), r.Finished(0, times)),
                r.Calls([0, launches[-1] + 1000 * cost], [r.Call("decode", kind="enqueue"), None]),
                *(r.Token(end - 1, 7, "x", []), r.Stopped(end, "length")),
            ]
        )
    )


def test_intervals_on_an_empty_queue_are_an_upper_bound_and_never_device_bound():
    figures = between_events(cost=20, start_after=1, duration=18, period=20)
    device = figures["decode"]["device"]
    assert (device["busy_ns"], device["least_busy_ns"], device["busy_is_upper_bound"]) == (1_800_000, 0, True)
    assert figures["verdict"].startswith("Launching limits this run")
    assert ("≤90%" in full_report(figures), "busy 0% to 90%" in full_report(figures)) == (True, True)


def test_the_events_on_a_full_queue_count_as_tracing_and_leave_it_device_bound():
    figures = between_events(cost=1, start_after=10, duration=8, period=10)
    device = figures["decode"]["device"]
    assert (device["busy_ns"], device["least_busy_ns"]) == (800_000, 600_000)
    assert device["idle_ns"]["tracing held up the run"] == 200_000
    assert figures["verdict"].startswith("The device limits this run: it is busy 60% to 79% of the time")
    assert figures["verdict"].endswith("tracing itself takes about 40% of the time.")


def test_every_figure_of_a_token_made_by_hand():
    figures = report(by_hand())
    decode = figures["decode"]
    assert figures["tokens"][0].items() >= {"number": 1, "read_from_token": 1, "host": decode["host"]}.items()
    assert decode["host"] == {
        "phases_ns": {"enqueue": 35, "wait": 870, "copy": 20, "sample": 40, "work": 0, "other": 35},
        "calls_ns": {
            **{"get_logits_ith > synchronize": 890, "sample": 40, "decode": 35},
            **{"(the loop itself)": 25, "get_logits_ith": 10},
        },
        "waits": [
            {
                "call": "get_logits_ith > synchronize",
                "count": 1,
                "during_ns": {"matvec": 800, "rmsnorm": 50, "copy": 20, "idle": 20},
            }
        ],
        "reads": {"fresh": 1},
    }
    assert decode["device"]["kernels"] == [
        {"name": "matvec", "runs": 1, "time_ns": 800, "gb_s": 10, "gflop_s": 5},
        {"name": "rmsnorm", "runs": 1, "time_ns": 85, "gb_s": 2, "gflop_s": 0},
        {"name": "copy", "runs": 1, "time_ns": 20, "gb_s": 2, "gflop_s": 0},
    ]
    assert decode["device"]["idle_ns"] == {
        "between queued operations": 5 + 4,
        "the host was still launching": 5,
        "the host was leaving a wait": 16,
        "the host was sampling": 40,
        "the host was between calls": 25,
    }
    assert decode["queue"] == {
        **{"operations": 3, "launches": 3, "mean_launch_ns": 10, "mean_delay_ns": 321, "max_delay_ns": 874},
        **{"mean_depth": 1.868, "max_depth": 3, "depth_when_decode_returned": 3, "timed_with_launch": 0},
    }


def test_the_overall_figures_of_our_own_recording():
    overall = report(by_hand())["overall"]
    assert [overall[name] for name in ("kernels", "copies", "busy_ns", "max_queued")] == [2, 1, 905, 2]
    (wait,) = overall["waits"]
    assert [wait[name] for name in ("call", "where", "count", "time_ns")] == ["synchronize", None, 1, 890]
    assert (wait["queue_ns"], wait["moving_ns"], wait["kernels_ns"]) == (
        854,
        20,
        {"matvec": 800, "rmsnorm": 50},
    )


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({}, "The device limits this run: it is busy 90% of the time, 88% of that in matvec"),
        ({"enqueued": (10, 400, 800), "times": (15, 50, 405, 450, 805, 820)}, "Launching limits"),
        ({"times": (15, 50, 50, 200, 200, 220), "work": 930}, "other work limits"),
    ],
)
def test_the_verdict_follows_the_figures(changes, phrase):
    assert phrase in report(by_hand(**changes))["verdict"]


SWITCHES = [
    {},
    {"sync": "every-op"},
    {"sample": "ahead", "launch": "graph"},
    {"stages": 2, "ubatch": 4, "copy_stream": True},
]


@pytest.fixture(params=SWITCHES, ids=str)
def real(request, device, small):
    with recorded(device) as recording:
        answered(chat_on(device, small, **request.param))
    return recording


@on("cpu", "cuda-double")
def test_the_parts_add_up(real):
    figures = report(real)
    for part in [figures["prompt"], figures["decode"], *figures["tokens"]]:
        host, device = part["host"], part["device"]
        assert sum(host["calls_ns"].values()) == sum(host["phases_ns"].values()) == part["duration_ns"]
        assert device["busy_ns"] + sum(device["idle_ns"].values()) == part["duration_ns"]
        for wait in host["waits"]:
            assert sum(wait["during_ns"].values()) == pytest.approx(host["calls_ns"][wait["call"]], abs=9)
    assert sum(token["queue"]["operations"] for token in figures["tokens"]) == len(real.ops_enqueued())


def check_export(recording):
    by_phase, tracks = defaultdict(list), defaultdict(list)
    for event in json.loads("".join(chrome_trace(recording)))["traceEvents"]:
        by_phase[event["ph"]].append(event)
    for event in by_phase["X"]:
        assert event["dur"] >= 0
        # Perfetto rounds these two to nanoseconds separately.
        begin, length = (math.floor(1000 * event[key] + 0.5) for key in ("ts", "dur"))
        tracks[event["pid"], event["tid"]].append((begin, begin + length))
    for slices in tracks.values():
        around = []
        for begin, end in sorted(slices, key=lambda each: (each[0], -each[1])):
            around = [outer for outer in around if outer > begin]
            assert all(end <= outer for outer in around)
            around.append(end)

    starts = {(e["pid"], e["tid"], e["ts"]) for e in by_phase["X"] if e["cat"] not in ("call", "token")}
    n_finished = sum(len(track.ends) for track in recording.tracks)
    assert (
        [e["id"] for e in by_phase["s"]] == [e["id"] for e in by_phase["f"]] == list(range(1, n_finished + 1))
    )
    assert all((e["pid"], e["tid"], e["ts"]) in starts for e in by_phase["s"] + by_phase["f"])
    return [event["args"]["operations"] for event in by_phase["C"]]


@on("cpu", "cuda-double")
def test_exported_slices_nest_and_each_operation_has_its_flow(real):
    depths = check_export(real)
    assert (depths[0], depths[-1]) == (1, 0)


@pytest.mark.parametrize("name", BUNDLED)
def test_perfetto_would_drop_no_slice_of_a_bundled_recording(name):
    assert check_export(read_recording(bundled_path(name)))[-1] == 0


def test_exporting_a_run_with_holds_and_a_fault():
    assert check_export(read_recording(SAMPLE))[-1] > 0


def test_the_depth_counter():
    assert check_export(by_hand((100, 200, 300), (150, 400, 400, 800, 800, 900))) == [1, 2, 3, 2, 1, 0]


def test_the_commands(capsys, tmp_path):
    assert main(["report", str(SAMPLE), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(report(read_recording(SAMPLE))))
    assert main(["report", str(SAMPLE), "--token", "2"]) == 0
    assert "== Token 2" in capsys.readouterr().out
    own = tmp_path / "run.json"
    own.write_bytes(SAMPLE.read_bytes())
    for words in (["report", own, "--token", 99], ["export", own, "-o", own], ["export", own, "-o", "x.pdf"]):
        assert main(list(map(str, words))) == 2
    assert own.read_bytes() == SAMPLE.read_bytes()


def test_each_set_of_switches_has_its_own_figures():
    figures = report(read_recording(SAMPLE))
    sets = figures["switches"]
    assert [(each["from_token"], each["values"]["stages"]) for each in sets[:3]] == [(1, 1), (3, 2), (5, 1)]
    assert sum(each["decode"]["steps"] for each in sets) == figures["decode"]["steps"]
    assert figures["verdict"] == sets[-1]["verdict"]


def test_the_engines_drain_is_not_told_as_the_loops_wait(device, small, streams):
    with recorded(device) as recording:
        chat = chat_on(device, small, sync="never", max_tokens=2)
        with held_up(streams[0]) as release:
            real_synchronize = chat.ctx.synchronize
            chat.ctx.synchronize = lambda: (release(), real_synchronize())
            answered(chat)
    screens = pytest.importorskip("support.screens", exc_type=ImportError)
    scene = screens.paused(recording)
    scene.playback.seek(scene.playback.story(1).longest("wait").begin)
    assert "This wait is not the loop's own" in screens.after_keys("", scene)
    assert [wait["call"] for wait in report(recording)["tokens"][1]["host"]["waits"]] == [
        "drain > synchronize"
    ]


def test_a_launch_outside_any_call_is_enqueueing(device):
    with recorded(device) as recording:
        stream, kernel = device.stream(), adding(device, x := filled(device, 0), x)
        device.tracer.emit(r.StepBegan(device.tracer.now(), 1))
        stream.enqueue(kernel, kernel)
        stream.synchronize()
        device.tracer.emit(r.Token(device.tracer.now(), None, "", []))
    assert report(recording)["decode"]["host"]["phases_ns"]["enqueue"] == sum(recording.tracks[0].costs) > 0
