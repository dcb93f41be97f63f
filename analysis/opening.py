"""Where to open a profile: where the device is at work, and not warming up."""

from streamscope.analysis.runs import main_run
from streamscope.analysis.steps import Step, step
from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER, Op


def opening_time(recording: Recording) -> int:
    """The first start in the first step that is about as full and as busy as any."""
    if recording.is_script:  # its every line is of interest
        return main_run(recording)[0].begin
    steps = [step(recording, number) for number in main_run(recording).numbers]
    fewest = max(map(_n_operations, steps)) / 4
    steps = [each for each in steps if _n_operations(each) >= fewest]
    least = max(map(_busy_share, steps)) / 2
    firsts = [op for each in steps if _busy_share(each) >= least and (op := _first_op(recording, each.begin))]
    # A step that still runs work from before the file has no launches to show for it.
    first = min(firsts, key=lambda op: recording.launch_time(op) is None, default=_first_op(recording, 0))
    return first.start if first else 0


def _n_operations(of: Step) -> int:
    return sum(len(track.started_between(of.begin, of.end)) for track in of.recording.tracks)


def _busy_share(of: Step) -> float:
    busy = sum(track.busy_until(of.end) - track.busy_until(of.begin) for track in of.recording.tracks)
    return busy / max(1, of.end - of.begin)


def _first_op(recording: Recording, since: int) -> Op | None:
    tracks = enumerate(recording.tracks)
    ops = [
        recording.op(stream, i) for stream, track in tracks for i in track.started_between(since, NEVER)[:1]
    ]
    return min(ops, key=lambda op: op.start, default=None)
