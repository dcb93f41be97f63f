"""The paged cache as a map. A block has its owner's letter, so that nothing is told by colour alone."""

from streamscope.analysis.moment import Moment
from streamscope.tracing.records import BlockRuns
from streamscope.tracing.requests import letter_of
from streamscope.visualizer.drawing.lines import Line, Style, first_that_fits, merged
from streamscope.visualizer.drawing.picture import Picture, boxed
from streamscope.visualizer.views.requests import style_of

_SHARED, _CACHED, _FREE = ("+", "attention bar bold"), ("○", "small"), ("·", "faint")


def draw(moment: Moment, width: int, height: int) -> Picture:
    recording, inside, n_rows = moment.recording, width - 4, height - 2
    blocks = recording.blocks.latest(moment.time) or recording.blocks[0]
    owned = [run for _, runs in blocks.tables for run in runs]
    # Blocks are taken from the start. So the map leaves out the free end, before it gives a cell several.
    used_up_to = min(blocks.n_blocks, max(map(sum, owned + blocks.cached), default=0))
    per_cell = max(1, -(-used_up_to // max(1, inside * n_rows)))
    cells: list[tuple[str, Style]] = [_FREE] * min(inside * n_rows, -(-blocks.n_blocks // per_cell))

    def paint(runs: BlockRuns, look: tuple[str, Style]) -> None:
        for first, n in runs:
            for i in range(first // per_cell, min(len(cells), (first + n - 1) // per_cell + 1)):
                cells[i] = look

    paint(blocks.cached, _CACHED)
    for sequence, runs in blocks.tables:
        style = style_of(recording.requests.get(sequence), moment.time)
        paint(runs, (letter_of(sequence), f"{style} bar bold{' alternate' * (sequence % 2)}"))
    paint(blocks.shared, _SHARED)

    lines = [merged(cells[start : start + inside]) for start in range(0, len(cells), inside)]
    n_cached = sum(n for _, n in blocks.cached)
    legend: Line = [_SHARED, (" shared ", "dim"), _CACHED, (" cached", "dim")]
    whole: Line = [("A", "good bar bold"), (" its own  ", "dim"), *legend, (f" ({n_cached:,})  ", "dim")]
    free: Line = [_FREE, (" free", "dim")]
    footer = first_that_fits(width - 6, whole + free, [*legend, (" ", "dim"), *free], legend)
    title = f"Cache: {blocks.n_blocks:,} blocks" if per_cell == 1 else f"Cache: {per_cell:,} blocks a cell"
    return boxed(lines, width, height, title, footer=footer)
