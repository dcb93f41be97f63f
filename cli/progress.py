"""Shows what is being prepared, on standard error."""

import sys
from pathlib import Path
from time import monotonic
from typing import Self

from streamscope.analysis.files import read_gradually
from streamscope.analysis.prediction import predicted
from streamscope.common.paths import shorten_paths
from streamscope.common.text import printable
from streamscope.tracing.recording import Recording

_BAR = "{l_bar}{bar:24}|"
_QUICK_S, _REFRESH_S = 0.7, 0.1


def read_with_progress(path: Path, card: str | None = None) -> Recording:
    """With a card, it is the prediction for that. A bar appears only if the file takes a while."""
    recording, next_at = Recording(), monotonic() + _QUICK_S
    with ProgressLine() as show:
        for share in read_gradually(path, recording):
            if monotonic() > next_at:
                show(f"Reading {path.name}", share)
                next_at = monotonic() + _REFRESH_S
    return predicted(recording, card) if card else recording


class ProgressLine:
    """On a terminal, one line that is rewritten and then erased. Elsewhere, only downloads are mentioned."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._last = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __call__(self, text: str, fraction: float | None) -> None:
        from tqdm import tqdm

        text = shorten_paths(text)
        if self._is_terminal:
            if fraction is None:
                line = f"{printable(text)}..."
            else:
                line = tqdm.format_meter(fraction, 1, 0, prefix=printable(text), bar_format=_BAR)
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        elif text.startswith("Downloading") and text != self._last:
            print(f"{printable(text)}...", file=sys.stderr)
        self._last = text

    def clear(self) -> None:
        if self._is_terminal and self._last:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._last = ""
