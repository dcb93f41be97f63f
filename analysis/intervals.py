"""On `cuda` an operation's time is the interval between two events, which holds more than the operation.

The second event takes the GPU about as long as a small kernel. And if the queue is empty, the first fires at
once, while the host has yet to make the launch. So the GPU was busy for at most the sum of the intervals.
"""

from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER, Op

WORTH_SAYING = 0.05  # of a stretch of time. More than this is called an upper bound
_LAUNCH_LATENCY_NS = 5000  # from the return of a launch until the GPU can know of it
_LARGEST_ALLOWANCE_NS = 100_000  # for the clock's error, which is a bound and seldom reached


def launch_part(recording: Recording, op: Op) -> int:
    """How much of its interval may have passed before it was launched. Zero unless the queue was empty."""
    if not (recording.info and recording.info.event_cost) or op.end == NEVER or op.info.kind == "wait":
        return 0
    launched = op.enqueued + op.cost + _LAUNCH_LATENCY_NS + min(recording.clock_error, _LARGEST_ALLOWANCE_NS)
    return max(0, min(launched - op.start, op.duration, op.cost))


def event_part(recording: Recording, op: Op) -> int:
    """How much of the rest went on the event at its end."""
    if not (recording.info and recording.info.event_cost) or op.end == NEVER or op.info.kind == "wait":
        return 0
    return min(recording.info.event_cost.device, op.duration - launch_part(recording, op))


def at_most(is_upper_bound: object) -> str:
    """What stands before such a figure."""
    return "≤" if is_upper_bound else ""
