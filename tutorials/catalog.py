"""The lessons, in their order. This imports no torch, so that `streamscope learn` opens at once."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent
PRINTED = "printed.txt"  # in a lesson's archive

_COURSE = [
    "streams/why_synchronize_looks_slow",
    "streams/timing_a_kernel",
    "streams/reading_too_early",
    "streams/copies_that_block",
    "streams/hidden_waits",
    "streams/launch_bound",
    "streams/running_ahead",
    "streams/two_streams",
    "streams/late_errors",
    "writing_kernels/residual_add",
    "writing_kernels/rms_norm",
    "writing_kernels/matrix_vector",
    "writing_kernels/tiled_matmul",
    "writing_kernels/rope_and_cache",
    "writing_kernels/flash_attention",
    "writing_kernels/decode_attention",
    "writing_kernels/fusion",
]


@dataclass(frozen=True)
class Lesson:
    number: int
    folder: str
    name: str

    @property
    def is_about_kernels(self) -> bool:
        return self.folder == "writing_kernels"

    @property
    def module(self) -> str:
        return f"streamscope.tutorials.{self.folder}.{self.name}"

    @property
    def recorded(self) -> Path:
        """Of a lesson on streams: an archive of its two runs, and of what it printed."""
        return ROOT / "recordings" / f"{self.name}.zip"

    @property
    def run_names(self) -> list[str]:
        return [f"lesson-{self.number}{letter}.jsonl" for letter in "ab"]

    def file(self, ending: str) -> Path:
        return ROOT / self.folder / f"{self.name}{ending}"

    @property
    def page(self) -> str:
        return self.file(".md").read_text(encoding="utf-8")

    @property
    def title(self) -> str:
        return self.page.partition("\n")[0].removeprefix("# ")


LESSONS = [Lesson(number, *path.split("/")) for number, path in enumerate(_COURSE, 1)]


def find_lesson(name: str) -> Lesson:
    """By its name, or its number."""
    for lesson in LESSONS:
        if name.replace("-", "_") in (lesson.name, str(lesson.number)):
            return lesson
    raise ValueError(f"there is no lesson {name!r}. To see their names: streamscope learn --list")
