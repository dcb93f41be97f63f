"""The simulation and the gains, on runs that are small enough to work out by hand. Times are in ms."""

import zipfile

import pytest

from streamscope.analysis.files import read_recording
from streamscope.analysis.gains import gains
from streamscope.analysis.recorded_machine import as_recorded
from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report
from streamscope.analysis.retiming import retimed
from streamscope.analysis.simulation import QUEUE_LIMIT, Latencies, Machine
from streamscope.analysis.steady import steady
from streamscope.tracing import records as r
from streamscope.tracing.recording import Recording
from support import ROOT
from support.recordings import assert_possible

MS = 1_000_000
KINDS = ["kernel", "upload", "download", "wait"]


class Program:
    """Only its order and its host's times are recorded. `run` gives the operations their durations."""

    def __init__(self, **info):
        about = r.RunInfo("s.py", "", "cpu", "", "", "", 0, None, "", [], "script", **info)
        self.records = [about, r.OpTable([r.OpInfo(kind, kind) for kind in KINDS])]
        self.records += [r.StreamOpened("a"), r.StreamOpened("b"), r.ThreadOpened("a"), r.ThreadOpened("b")]
        self.now, self.durations = 0, [[], []]

    def _call(self, call, ms, thread):
        self.records.append(r.Calls([self.now, self.now + max(1, int(ms * MS))], [call, None], thread))
        self.now += max(1, int(ms * MS))

    def step(self):
        self.records.append(r.StepBegan(self.now, name="step"))

    def work(self, ms):
        self.now += int(ms * MS)

    def launch(self, ms, stream=0, kind="kernel", cost=0, thread=0):
        self.durations[stream].append(int(ms * MS))
        self.records.append(r.Enqueued(stream, [KINDS.index(kind)], [self.now], [max(1, int(cost * MS))]))
        self.records.append(r.Finished(stream, [self.now, self.now]))
        self._call(r.Call(kind, kind="launch"), cost, thread)
        return r.Place(stream, len(self.durations[stream]))

    def wait_event(self, place, stream):
        self.records.append(r.Dependency(self.launch(0, stream, "wait"), place))

    def wait(self, place, line=1, thread=0):
        self._call(r.Call("wait", None, (place,), "wait", f"s.py:{line}"), 0, thread)

    def run(self, latencies=(0, 0, 0, 0)):
        recording = Recording([*self.records, r.Stopped(self.now + 1, "stopped")])
        recording.complete()
        result = retimed(recording, Machine(self.durations, [int, int], Latencies(*latencies)))
        assert_possible(result)
        return result


def ms(times):
    return [round(each / MS, 1) for each in times]


def test_a_stream_keeps_order_an_event_holds_another_back_and_a_wait_holds_the_host():
    p = Program()
    first = p.launch(10, cost=1)
    p.launch(5)
    p.wait_event(first, stream=1)
    p.wait(p.launch(2, stream=1))
    p.work(3)
    p.launch(1, stream=1)
    run = p.run([MS // 2, MS // 10, 2 * MS, 0])
    assert [ms(track.starts) for track in run.tracks] == [[1.5, 11.6], [11.6, 11.7, 19.2]]
    assert ms([run.host.waits[0].begin, run.host.waits[0].end]) == [1, 15.7]


def test_copies_in_one_direction_take_turns_and_the_two_directions_overlap():
    p = Program()
    p.launch(4, 0, "upload"), p.launch(4, 1, "upload"), p.launch(4, 0, "download")
    assert [ms(track.starts) for track in p.run().tracks] == [[0, 4], [4]]


def test_on_one_card_large_kernels_of_two_streams_take_turns_and_a_copy_goes_on_beside_them():
    p = Program()
    p.launch(4, 0), p.launch(4, 1), p.launch(4, 0, "upload")
    run = p.run()
    shared = retimed(run, as_recorded(run)._replace(is_one_card=True))
    assert [[ms(track.starts) for track in each.tracks] for each in (run, shared)] == [
        [[0, 4], [0]],
        [[0, 4], [4]],
    ]


def test_a_launch_blocks_when_the_queue_is_full_and_not_once_the_device_is_faster():
    p = Program()
    for _ in range(QUEUE_LIMIT + 2):
        p.launch(1)
    run = p.run()
    assert [(each.kind, *ms([each.end])) for each in run.host.waits] == [("queue full", 1), ("queue full", 2)]
    assert not retimed(run, Machine([[0] * 2000, []], [int, int], Latencies(0, 0, 0, 0))).host.waits


def test_a_thread_that_takes_its_turn_is_late_if_the_other_one_was():
    p = Program()
    p.wait([p.launch(10) for _ in range(4)][-1])
    p.work(1)
    p.launch(1, stream=1, thread=1)
    assert ms(p.run().tracks[1].starts) == [41]


def loop(host, device, *, n_launches=1, cost=0, lines=(1,), **info):
    p = Program(**info)
    for _ in range(8):
        p.step()
        p.work(host)
        place = [p.launch(device / n_launches, cost=cost) for _ in range(n_launches)][-1]
        for line in lines:
            p.wait(place, line)
    return p.run()


@pytest.mark.parametrize(
    ("run", "of_waits", "of_all", "of_graph", "limited_by"),
    [
        (loop(1, 13), [1], 1, 0, "device"),
        (loop(6, 10), [6], 6, 0, "waits"),
        (loop(30, 2), [2], 2, 0, "host"),
        (loop(6, 10, lines=(1, 2)), [0, 0], 6, 0, "waits"),  # one hides behind the other
        (loop(1, 2, n_launches=20, cost=1), [0.1], 0.1, 17.1, "host"),
    ],
)
def test_what_waits_and_a_graph_are_worth(run, of_waits, of_all, of_graph, limited_by):
    figures = report(run)
    assert ms(wait["gain_ns"] for wait in figures["overall"]["waits"]) == of_waits
    gained = (figures["steady"][name] for name in ("gain_without_waits_ns", "gain_as_graph_ns"))
    assert (*ms(gained), figures["steady"]["limited_by"]) == (of_all, of_graph, limited_by)


def test_waits_are_ranked_by_their_worth_and_not_by_how_long_they_block():
    p = Program()
    for _ in range(8):
        p.step()
        p.wait(p.launch(13), line=1)
        p.work(0.6)
        p.wait(p.launch(4), line=2)
        p.work(3)
    figures = report(p.run())
    assert [wait["where"] for wait in figures["overall"]["waits"]] == ["s.py:2", "s.py:1"]
    text = " ".join(full_report(figures).split())
    assert "blocks for 13.0 ms; without it a step would be at most 600 µs shorter (predicted)" in text


def test_a_prediction_is_unclear_if_the_range_of_the_host_changes_it():
    limits = [
        report(loop(2.5, 10, predicted_for="h100", host_range=each))["steady"]["limited_by"]
        for each in [(0.9, 1.1), (0.5, 2)]
    ]
    assert limits == ["device", "unclear"]


def test_a_run_that_the_rules_do_not_explain_gets_no_gains():
    p, late = Program(), Recording()
    for _ in range(8):
        p.step()
        p.wait(p.launch(0))
        p.records[-1].times[1] += 20 * MS  # with nothing to wait for
        p.work(21)
    late.extend([*p.records, r.Stopped(p.now, "stopped")])
    late.complete()
    figures = report(late)
    assert "a step takes 21.0 ms, but 2.0 ms in our simulation" in figures["steady"]["no_gains_because"]
    assert figures["overall"]["waits"][0]["gain_ns"] is figures["steady"]["gain_as_graph_ns"] is None


def test_each_bundled_recording_comes_back(tmp_path):
    for each in (ROOT / "tutorials/recordings").glob("*.zip"):
        zipfile.ZipFile(each).extractall(tmp_path)
    paths = [*(ROOT / "visualizer/recordings").glob("*.jsonl"), *tmp_path.glob("*.jsonl")]
    runs = [run for run in map(read_recording, paths) if not run.fault]
    assert len(runs) > 25
    for run in runs:
        steps = steady(run).steps
        again = steady(retimed(run, as_recorded(run)))
        assert [each.number for each in again.steps] == [each.number for each in steps]
        assert again.duration == pytest.approx(steady(run).duration, rel=0.03) and not gains(run).why_none
