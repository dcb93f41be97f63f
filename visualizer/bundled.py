"""The recordings that come with streamscope. `make recordings` makes them again."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from streamscope.common.defaults import DEFAULT_MODEL, DEFAULT_PROMPT
from streamscope.common.paths import short_path

FOLDER = Path(__file__).with_name("recordings")


class Bundled(NamedTuple):
    shows: str
    options: str  # of `streamscope generate`; or with `--traffic`, of `streamscope serve`
    prompt: str = DEFAULT_PROMPT


_LONG_PROMPT = "Count the words in this list: " + " ".join(["stream queue kernel event"] * 56)
_LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_TRICKLE = "--traffic trickle --fuse"  # fused, only to keep the files small
BUNDLED = {
    "default": Bundled("the question itself: enqueue, wait, copy, sample", "--max-tokens 24"),
    "never": Bundled("without the wait, the text goes wrong", "--max-tokens 16 --sync never"),
    "blocking": Bundled("a blocking copy moves the wait into decode", "--max-tokens 10 --copy blocking"),
    "launch-bound": Bundled("slow launches starve the device", "--max-tokens 10 --launch-cost 150"),
    "ahead": Bundled("the next token is queued before this one is read", "--max-tokens 10 --sample ahead"),
    "pipeline": Bundled(
        "a long prompt climbs through two stages", "--max-tokens 4 --stages 2 --ubatch 64", _LONG_PROMPT
    ),
    "speculation": Bundled(
        "a small model guesses, and one pass checks them all",
        f"--max-tokens 20 --model {_LARGER_MODEL} --draft {DEFAULT_MODEL} --draft-tokens 3 --fuse",
    ),
    "continuous": Bundled("a server: requests join a batch, and steps overlap", _TRICKLE),
    "static": Bundled("the same requests wait for a whole batch to end", f"{_TRICKLE} --batching static"),
    "no-overlap": Bundled("the same, but the host schedules after its wait", f"{_TRICKLE} --no-overlap"),
    "prefix-hit": Bundled("requests share the blocks of one system prompt", "--traffic shared --fuse"),
    "preemption": Bundled(
        "the blocks run out, and a request must step back",
        "--traffic growing --fuse --cache-tokens 176 --no-prefix-cache",
    ),
}
# For the lab in tutorials/instructors.md. These do not say which switches they were made with.
UNLABELLED = {
    "mystery-1": Bundled("", "--max-tokens 8 --host-work 60"),
    "mystery-2": Bundled("", "--max-tokens 8 --sync every-op"),
    "mystery-3": Bundled("", "--max-tokens 8 --launch-cost 200"),
}


def bundled_path(name: str) -> Path:
    return FOLDER / f"{name}.jsonl"


def find_recording(name: str | os.PathLike[str]) -> Path:
    """A file of that name comes before a bundled recording."""
    path = Path(name)
    return bundled_path(str(name)) if name in BUNDLED | UNLABELLED and not path.is_file() else path


def shown_names(paths: Sequence[str | os.PathLike[str]]) -> list[str]:
    """Without their folders, unless those are all that tells two apart."""
    names = [Path(path).name for path in paths]
    return names if len(set(names)) == len(names) else list(map(short_path, paths))
