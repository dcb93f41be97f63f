"""The lessons, in their order. This imports no torch, so that `streamscope learn` opens at once."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent

_STREAMS = [
    *(
        "why_synchronize_looks_slow",
        "timing_a_kernel",
        "reading_too_early",
        "copies_that_block",
        "hidden_waits",
    ),
    *("launch_bound", "running_ahead", "two_streams", "late_errors"),
]
_KERNELS = [
    *("residual_add", "rms_norm", "matrix_vector", "tiled_matmul", "rope_and_cache"),
    *("flash_attention", "decode_attention", "fusion"),
]


@dataclass(frozen=True)
class Lesson:
    folder: str
    name: str
    number: int  # within its folder

    @property
    def is_about_kernels(self) -> bool:
        return self.folder == "writing_kernels"

    @property
    def module(self) -> str:
        return f"streamscope.tutorials.{self.folder}.{self.name}"

    def file(self, ending: str) -> Path:
        return ROOT / self.folder / f"{self.name}{ending}"

    @property
    def page(self) -> str:
        return self.file(".md").read_text(encoding="utf-8")

    @property
    def title(self) -> str:
        return self.page.partition("\n")[0].removeprefix("# ")


LESSONS = [
    Lesson(folder, name, number)
    for folder, names in [("streams", _STREAMS), ("writing_kernels", _KERNELS)]
    for number, name in enumerate(names, 1)
]


def find_lesson(name: str) -> Lesson:
    """By its name, or its place in the whole course."""
    for place, lesson in enumerate(LESSONS, 1):
        if name.replace("-", "_") in (lesson.name, str(place)):
            return lesson
    raise ValueError(f"there is no lesson {name!r}. To see their names: streamscope learn --list")
