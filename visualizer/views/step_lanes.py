"""A server's two rows of the timeline: which step waits in the queue, and which one the device is running."""

from itertools import groupby

from streamscope.analysis.steps import step, step_number_at
from streamscope.tracing.recording import Recording
from streamscope.visualizer.drawing.lines import Style, first_label_that_fits
from streamscope.visualizer.views.axis import Axis, Cells, Rows


def rows_of(recording: Recording, axis: Axis) -> Rows:
    queued, running = list[int | None](), list[int | None]()
    for begin, end in axis.intervals:
        time = (begin + end) // 2
        newest = step_number_at(recording, time)
        numbers = range(max(recording.first_step, newest - 2), newest + 1)
        works = [(n, work) for n in numbers if (work := step(recording, n).work_on_device)]
        queued.append(next((n for n, (start, _) in works if time < start), None))
        running.append(next((n for n, (start, end) in works if start <= time < end), None))
    return [("queued", _bars(queued, "dim", " ")), ("running", _bars(running, "brand", "░"))]


def _bars(numbers: list[int | None], style: Style, blank: str) -> Cells:
    cells: Cells = []
    for number, columns in groupby(numbers):
        width = len(list(columns))
        if number is None:
            cells += [(blank, "faint")] * width
        else:
            label = first_label_that_fits(width, f"▏step {number + 1}", f"▏{number + 1}", "▏" * (width > 1))
            cells += [(each, f"{style} bar bold{' alternate' * (number % 2)}") for each in label.ljust(width)]
    return cells
