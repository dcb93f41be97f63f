"""A request: one prompt, the answer so far, and how far the device has got with them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["length", "stop", "cancelled", "error"]


class Sampling(NamedTuple):
    """A `Sampler`'s settings, as the device gets them. 0 turns each of the first three off."""

    temperature: float = 0
    top_k: float = 0
    top_p: float = 0
    seed: int = 0


class Origin(NamedTuple):
    """What a server knows about a request, for the recording."""

    question: str  # the prompt, without its template
    is_private: bool
    came_at: int  # on `time.perf_counter_ns`


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    number: int = 0  # in the order of arrival
    origin: Origin | None = None

    answer: list[int] = field(default_factory=list)  # the tokens that have reached the host
    finish_reason: FinishReason | None = None
    n_cached: int = 0  # tokens of the prompt that the prefix cache saved us
    n_preemptions: int = 0

    # These count queued steps as done, since the stream will run them before any later one.
    n_computed: int = 0  # tokens whose keys and values are in the cache
    n_on_device: int = 0  # tokens that are being sampled, and that the host has not seen yet
    block_table: list[int] = field(default_factory=list)  # position p is in block_table[p // block_size]
    block_hashes: list[bytes] = field(default_factory=list)  # see `blocks.py`

    def __repr__(self) -> str:
        state = self.finish_reason or "unfinished"
        return f"<request {self.number}: {len(self.prompt)} + {len(self.answer)} tokens, {state}>"

    @property
    def n_known(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def n_tokens(self) -> int:
        return self.n_known + self.n_on_device

    def tokens(self, start: int, end: int) -> list[int]:
        """By position, in the prompt and then the answer. A token that is still on the device is left out."""
        n = len(self.prompt)
        return self.prompt[start:end] + self.answer[max(0, start - n) : max(0, end - n)]
