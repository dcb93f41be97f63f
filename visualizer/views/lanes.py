"""Which lanes a timeline has: one for each thread of the host and each stream, as far as they fit."""

from collections import defaultdict

from streamscope.analysis.moment import streams_between
from streamscope.tracing.host_thread import HostThread, during
from streamscope.tracing.recording import Recording
from streamscope.visualizer.views import host_lanes, stream_lanes
from streamscope.visualizer.views.axis import Axis, Rows

_FAMILY_NAMES = {"product": " matrix", "attention": " attention", "small": " small"}

Lane = HostThread | list[int]  # a thread, or streams that have one name and follow one another


def all_lanes(recording: Recording, axis: Axis | None = None) -> list[Lane]:
    """New switches come with new streams. So there, only those of this stretch of time count."""
    by_title = defaultdict(list)
    for stream, track in enumerate(recording.tracks):
        if not axis or len(recording.switches) < 2 or track.is_in_use(axis.begin, axis.end):
            by_title[track.title].append(stream)
    return [recording.host, *(thread for thread in recording.threads[1:] if thread.times), *by_title.values()]


def main_lanes(recording: Recording, axis: Axis, n_rows: int) -> list[Lane]:
    """If not all fit: the main thread, the busiest stream, the one that it waits for, and so on."""
    if len(every := all_lanes(recording, axis)) <= n_rows:
        return every

    def busy(stream: int) -> int:
        return recording.tracks[stream].busy_until(axis.end) - recording.tracks[stream].busy_until(axis.begin)

    streams = sorted(streams_between(recording, axis.begin, axis.end), key=busy, reverse=True)
    main, *others = recording.launching_threads
    waits = during(main.waits, axis.begin, axis.end)
    longest = max(waits, key=lambda span: span.end - span.begin, default=None)
    if longest and len(longest.awaited) == 1 and (awaited := longest.awaited[0].stream) in streams[1:]:
        streams.insert(1, streams.pop(streams.index(awaited)))
    of_streams = [lane for stream in streams for lane in every if isinstance(lane, list) and stream in lane]
    ranked = [main, *of_streams[:2], *others[:1], *of_streams[2:], *others[1:]]
    return [lane for lane in every if lane in ranked[:n_rows]]


def rows_of(
    recording: Recording, lanes: list[Lane], axis: Axis, n_spare_rows: int, *, with_families: bool
) -> Rows:
    """A thread that launches gets a second row, for its waits and launches, if there is one to spare."""
    of_streams = [lane for lane in lanes if isinstance(lane, list)]
    columns = [stream_lanes.columns_of(recording, lane, axis) for lane in of_streams]
    running = host_lanes.busiest_operations(columns, axis)
    rows: Rows = []
    for thread in (lane for lane in lanes if isinstance(lane, HostThread)):
        has_room = n_spare_rows > 0 and bool(thread.launches or thread.waits or thread.phases)
        rows += host_lanes.rows_of(recording, thread, running, axis, has_room=has_room)
        n_spare_rows -= has_room
    if n_spare_rows >= 7:
        rows.append(("", []))
    for lane, its_columns in zip(of_streams, columns, strict=True):
        cells = stream_lanes.stream_lane(recording, lane, its_columns, axis)
        stream_lanes.mark_standstills(recording, lane[-1], cells, axis)
        rows.append((recording.tracks[lane[0]].title, cells))
    if n_spare_rows >= 5 and with_families:
        families = stream_lanes.family_lanes(recording, [each for lane in of_streams for each in lane], axis)
        rows += [(_FAMILY_NAMES[family], cells) for family, cells in families.items()]
    return rows
