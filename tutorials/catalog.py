"""The lessons, in their order. This imports no torch, so that `streamscope learn` opens at once."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_state_path

ROOT = Path(__file__).parent
PRINTED = "printed.txt"  # in a lesson's archive
_FOLDED = re.compile(r"<details>\s*<summary>(.*?)</summary>\s*(.*?)\s*</details>", re.DOTALL)

# Each with the function or class that an answer defines. A lesson keeps its number, so a new one goes last.
_COURSE = [
    ("streams", "why_synchronize_looks_slow", "TinyContext"),
    ("streams", "timing_a_kernel", "time_kernels"),
    ("streams", "reading_too_early", "read_answer"),
    ("streams", "copies_that_block", "round_trip"),
    ("streams", "hidden_waits", "sum_of_positives"),
    ("streams", "launch_bound", "GraphedStep"),
    ("streams", "running_ahead", "generate_ahead"),
    ("streams", "two_streams", "process_batches"),
    ("streams", "late_errors", "mean_loss"),
    ("writing_kernels", "residual_add", "residual_add"),
    ("writing_kernels", "rms_norm", "rms_norm"),
    ("writing_kernels", "matrix_vector", "matrix_vector"),
    ("writing_kernels", "tiled_matmul", "tiled_matmul"),
    ("writing_kernels", "rope_and_cache", "rope_and_cache"),
    ("writing_kernels", "flash_attention", "flash_attention"),
    ("writing_kernels", "decode_attention", "merge_attention"),
    ("writing_kernels", "fusion", "fused_swiglu"),
    ("writing_kernels", "quantized_weights", "int8_matrix_vector"),
    ("writing_kernels", "from_scratch", "swiglu_from_scratch"),
    ("streams", "reading_a_profile", "train_epoch"),
    ("serving", "continuous_batching", "schedule_step"),
    ("serving", "block_tables", "BlockTables"),
    ("serving", "paged_attention", "paged_attention"),
    ("serving", "overlap_loop", "overlap_loop"),
    ("serving", "speculative_decoding", "accept_guesses"),
    ("projects", "your_scheduler", "make_scheduler"),
    ("projects", "slow_training", "train_quickly"),
]
FIRST_PAGE, GLOSSARY = ROOT / "what_is_a_gpu.md", ROOT / "glossary.md"  # these have no number


def title_of(page: Path) -> str:
    return page.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


@dataclass(frozen=True)
class Lesson:
    number: int
    folder: str
    name: str
    function: str

    @property
    def is_about_kernels(self) -> bool:
        return self.folder == "writing_kernels" or self.name == "paged_attention"

    @property
    def is_recorded(self) -> bool:
        """Whether its script saves two runs. Those come with it, for systems that cannot run it."""
        return self.folder in ("streams", "serving")

    @property
    def module(self) -> str:
        return f"streamscope.tutorials.{self.folder}.{self.name}"

    @property
    def recorded(self) -> Path:
        """An archive of its two runs, and of what it printed."""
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
        return title_of(self.file(".md"))

    @property
    def hints(self) -> list[str]:
        return [text for name, text in _FOLDED.findall(self.page) if name.startswith("Hint")]

    @property
    def answers(self) -> list[str]:
        """To the page's questions, and last to its exercise."""
        return [text for name, text in _FOLDED.findall(self.page) if not name.startswith("Hint")]

    @property
    def folded_page(self) -> str:
        """With each hint and answer replaced by the command that prints it."""
        counts = Counter[str]()

        def command(found: re.Match[str]) -> str:
            option = "--hint" if found[1].startswith("Hint") else "--answer"
            counts[option] += 1
            return f"{found[1]}: `streamscope learn {self.name} {option} {counts[option]}`"

        return _FOLDED.sub(command, self.page)

    @property
    def _tick(self) -> Path:
        """An empty file, which exists once this user has solved the exercise."""
        return user_state_path("streamscope") / "solved" / self.name

    @property
    def is_solved(self) -> bool:
        return os.path.lexists(self._tick)

    def mark_solved(self) -> None:
        with suppress(OSError):  # a home that cannot be written costs a tick, and not a pass
            self._tick.parent.mkdir(parents=True, exist_ok=True)
            self._tick.touch()


LESSONS = [Lesson(number, *each) for number, each in enumerate(_COURSE, 1)]


def find_lesson(name: str) -> Lesson:
    """By its name, or its number."""
    for lesson in LESSONS:
        if name.replace("-", "_") in (lesson.name, str(lesson.number)):
            return lesson
    raise ValueError(f"there is no lesson {name!r}. To see their names: streamscope learn --list")
