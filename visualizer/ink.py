"""Lines of styled text, with no markup: whatever a model writes is only ever characters."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from rich.cells import cell_len, set_cell_size

from streamscope.tracing.records import OpInfo

# What a piece of text is. The stylesheet gives each its look.
Ink = Literal[
    "plain", "strong", "dim", "faint", "brand", "badge", "error", "good", "current",
    "enqueue", "wait", "copy", "sample", "product", "attention", "small",
    "enqueue-bar", "wait-bar", "copy-bar", "sample-bar",
]  # fmt: skip
Line = list[tuple[str, Ink]]

_EIGHTHS = " ▏▎▍▌▋▊▉"


@dataclass(frozen=True)
class Picture:
    lines: list[Line] = field(default_factory=list)
    title: str = ""
    subtitle: str = ""


def op_ink(info: OpInfo) -> Ink:
    if info.kind != "kernel":
        return "wait" if info.kind == "wait" else "copy"
    return (
        "product" if info.kernel.startswith("mat") else "attention" if "attention" in info.kernel else "small"
    )


def op_name(info: OpInfo) -> str:
    match info.kind:
        case "download":
            return f"copy {info.name} to host"
        case "upload":
            return f"copy {info.name} to device"
    return info.name if info.layer is None else f"layer {info.layer:<2} {info.name}"


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def fit(text: str, width: int) -> str:
    """Exactly this many cells: padded, or cut with an ellipsis."""
    if cell_len(text) > width > 0:
        return set_cell_size(text, width - 1) + "…"
    return set_cell_size(text, max(0, width))


def crop(line: Line, width: int) -> Line:
    """Exactly this many cells."""
    result: Line = []
    for text, ink in line:
        if cell_len(text) > width:
            return [*result, (fit(text, width), ink)]
        result.append((text, ink))
        width -= cell_len(text)
    return [*result, (" " * width, "plain")]


def spread(left: Line, right: Line, width: int) -> Line:
    """One part at each edge. The left one gives way."""
    return [*crop(left, width - width_of(right) - 1), (" ", "plain"), *right] if right else crop(left, width)


def bar(fraction: float, width: int) -> str:
    whole, eighths = divmod(round(max(0.0, min(1.0, fraction)) * width * 8), 8)
    return fit("█" * whole + _EIGHTHS[eighths].strip(), width)


def merged(cells: Iterable[tuple[str, Ink]]) -> Line:
    """Neighbours of one ink as one piece, which is far cheaper to draw."""
    line: Line = []
    for text, ink in cells:
        if line and line[-1][1] == ink:
            line[-1] = (line[-1][0] + text, ink)
        else:
            line.append((text, ink))
    return line
