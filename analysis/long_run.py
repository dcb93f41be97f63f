"""A run of any length in bounded memory: its oldest steps are forgotten, but their totals are kept."""

from collections.abc import Iterable

from streamscope.analysis.overall import Figures, overall
from streamscope.analysis.report import report
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Record

LARGEST_RECORDING = 1_000_000  # about 100,000 operations of a script
_SUMS = ("kernels", "copies", "memsets", "busy_ns", "idle_ns")
_SUMS_OF_WAITS = ("count", "time_ns", "queue_ns", "moving_ns")


class LongRun:
    def __init__(self) -> None:
        self.recording = Recording()
        self._forgotten: Figures | None = None

    def extend(self, new: Iterable[Record]) -> None:
        recording = self.recording
        recording.extend(new)
        while recording.is_script and recording.size > LARGEST_RECORDING and len(recording.steps) > 8:
            n_steps = len(recording.steps) // 4
            if (until := recording.steps[n_steps].time) > recording.horizon:  # not all of them has arrived
                return
            self._forgotten = _added(self._forgotten, overall(recording, until=until))
            recording.forget(n_steps)

    def report(self) -> Figures:
        """`overall` is of the whole run, and the rest of the steps that are left."""
        figures = report(self.recording, with_tokens=False)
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
            wait = longer | {name: known[name] + wait[name] for name in _SUMS_OF_WAITS}
            wait["kernels_ns"] = dict(sorted(kernels.items(), key=lambda item: -item[1]))
        places[key] = wait
    return later | {
        **{name: earlier[name] + later[name] for name in _SUMS},
        "max_queued": max(earlier["max_queued"], later["max_queued"]),
        "waits": sorted(places.values(), key=lambda wait: -wait["time_ns"]),
    }
