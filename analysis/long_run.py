"""A run of any length in bounded memory: its oldest steps are forgotten, but their totals are kept."""

from collections.abc import Iterable
from time import monotonic

from streamscope.analysis.find_steps import find_steps
from streamscope.analysis.overall import Figures, overall
from streamscope.analysis.report import report
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Record

LARGEST_RECORDING = 1_000_000  # about 100,000 operations of a script
_SHARE_OF_SEARCHING = 0.1  # of the time, at most, goes on finding the steps of a script that still runs
_SUMS = ("kernels", "copies", "memsets", "busy_ns", "idle_ns")
_SUMS_OF_WAITS = ("count", "time_ns", "queue_ns", "moving_ns")


class LongRun:
    def __init__(self) -> None:
        self.recording = Recording()
        self._forgotten: Figures | None = None
        self._next_search = 0.0

    def extend(self, new: Iterable[Record]) -> None:
        recording = self.recording
        recording.extend(new)
        # A profile comes all at once, and has a limit of its own.
        while recording.kind == "script" and recording.size > LARGEST_RECORDING:
            find_steps(recording)
            steps = recording.steps
            quarter = (3 * steps[0].time + recording.horizon) // 4  # for a script with no loop
            until = steps[len(steps) // 4].time if len(steps) > 8 else quarter
            if not steps[0].time < until <= recording.horizon:  # not all of that has arrived
                return
            self._forgotten = _added(self._forgotten, overall(recording, until=until))
            recording.forget_before(until)

    def update_steps(self) -> None:
        """For the screen, which shows the steps before the script has ended."""
        if (began := monotonic()) >= self._next_search:
            find_steps(self.recording)
            self._next_search = began + (monotonic() - began) / _SHARE_OF_SEARCHING

    def complete(self) -> None:
        self.recording.complete()
        find_steps(self.recording)

    def report(self) -> Figures:
        """`overall` is of the whole run, and the rest of the steps that are left."""
        figures = report(self.recording, with_steps=False)
        return figures | {"overall": _added(self._forgotten, figures["overall"])}


def _added(earlier: Figures | None, later: Figures) -> Figures:
    if earlier is None:
        return later
    places: dict[tuple[str, ...], Figures] = {}
    for wait in earlier["waits"] + later["waits"]:
        key = wait["call"], wait["where"], wait["library"], wait["cause"]
        if known := places.get(key):
            longer = max(known, wait, key=lambda each: each["longest"]["time_ns"])
            names = {*known["kernels_ns"], *wait["kernels_ns"]}
            kernels = {
                name: known["kernels_ns"].get(name, 0) + wait["kernels_ns"].get(name, 0) for name in names
            }
            sums = {name: known[name] + wait[name] for name in _SUMS_OF_WAITS}
            wait = longer | sums | {"per_step": wait["per_step"]}
            wait["kernels_ns"] = dict(sorted(kernels.items(), key=lambda item: -item[1]))
        places[key] = wait
    return later | {
        **{name: earlier[name] + later[name] for name in _SUMS},
        "max_queued": max(earlier["max_queued"], later["max_queued"]),
        "waits": sorted(places.values(), key=lambda wait: -wait["time_ns"]),
    }
