"""Records real runs, and checks that nothing impossible was recorded."""

from contextlib import contextmanager
from itertools import pairwise

from streamscope.llama import loops
from streamscope.tracing import wire
from streamscope.tracing.recording import NEVER, Recording
from streamscope.tracing.tracer import Recorder


@contextmanager
def recorded(device):
    """Trace the streams made inside this block. The recording is whole once the block is left."""
    recording = Recording()

    def through_the_wire(records):
        recording.extend(map(wire.decode, wire.encode(records).splitlines()))

    with Recorder(through_the_wire, loops.generate.__code__) as device.tracer:
        yield recording
    assert_possible(recording)


def assert_possible(recording):
    slack = recording.clock_error
    ops = recording.ops_enqueued(0, NEVER)
    for op in ops:
        assert op.enqueued - slack <= op.start <= op.end, op
    for before, after in pairwise(ops):
        if before.stream == after.stream and after.start != NEVER:
            assert before.end <= after.start + 2 * slack, (before, after)
    if len(recording.tracks) == 1:
        for wait in (span for span in recording.spans if span.name == "synchronize"):
            assert all(op.end <= wait.end + slack for op in ops if op.enqueued < wait.begin), wait
