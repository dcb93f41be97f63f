"""Records real runs, and checks that nothing impossible was recorded."""

from contextlib import contextmanager
from itertools import pairwise

from streamscope.analysis.files import read_recording
from streamscope.tracing import wire
from streamscope.tracing.recorder import Recorder
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER


@contextmanager
def recorded(device, **options):
    """Trace the streams made inside this block. The recording is whole once the block is left."""
    recording = Recording()
    with Recorder(recording.extend, **options) as recorder:
        device.trace(recorder)
        yield recording


@contextmanager
def every_recording_checked(monkeypatch):
    """Whatever any recorder reports inside this block also goes through the file format, and is checked."""
    recordings, real_init = [], Recorder.__init__

    def init(self, sink, **options):
        recordings.append(recording := Recording())

        def both(records):
            recording.extend(map(wire.decode, wire.encode(records).splitlines()))
            sink(records)

        real_init(self, both, **options)

    monkeypatch.setattr(Recorder, "__init__", init)
    yield
    for recording in recordings:
        assert_possible(recording)


def opened(path):
    """A recording that another process has made."""
    recording = read_recording(path)
    assert_possible(recording)
    return recording


def assert_possible(recording):
    slack, ops = recording.clock_error, recording.ops_enqueued()
    for op in ops:
        assert op.enqueued - slack <= op.start <= op.end, f"starts before its enqueue: {op}"
    for before, after in pairwise(ops):
        if before.stream == after.stream and after.start != NEVER:
            assert before.end <= after.start + 2 * slack, f"overlap: {before}, {after}"

    waits = [(span.end, place) for span in recording.spans_begun() for place in span.awaited]
    waits += [(op.end, on) for at, on in recording.dependencies.items() if (op := recording.op_before(at))]
    for end, place in waits:
        awaited = recording.op_before(place)
        if awaited and end != NEVER and not (recording.fault and awaited.end == NEVER):
            assert awaited.end <= end + 2 * slack, f"a wait ends before {awaited}"


def damaged(value, chance):
    """One thing changed, at any depth."""
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.15:
            del value[key]
        else:
            value[key] = damaged(value[key], chance)
        return value
    return chance.choice(
        [None, -1, 0, 1, 7, 10**9, 2**59, 2**70, 0.5, float("nan"), "", "\x1b[2J", [], {}, True]
    )
