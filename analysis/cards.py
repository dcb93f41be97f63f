"""Some GPUs' published figures, and how long an operation would take on each. See docs/prediction.md."""

from typing import NamedTuple

from streamscope.tracing.track import Op


class Card(NamedTuple):
    name: str
    title: str
    bandwidth: float  # of its memory, in bytes/s
    link: float  # to the host, in bytes/s in each direction
    teraflops: dict[str, float]  # for dense products, by dtype

    def peak(self, dtype: str) -> float:
        """In FLOP/s. Without tensor cores for a dtype, a card computes in float32."""
        return 1e12 * self.teraflops.get(dtype, self.teraflops["float32"])


CARDS = {
    card.name: card
    for card in (
        Card("h100", "H100", 3350e9, 64e9, {"float32": 67, "tf32": 495, "float16": 989, "bfloat16": 989}),
        Card("a100", "A100", 2039e9, 32e9, {"float32": 19.5, "tf32": 156, "float16": 312, "bfloat16": 312}),
        Card("rtx4090", "RTX 4090", 1008e9, 32e9, {"float32": 83, "float16": 165, "bfloat16": 165}),
        Card("t4", "T4", 320e9, 16e9, {"float32": 8.1, "float16": 65}),
    )
}


def card_named(name: str) -> Card:
    if name not in CARDS:
        raise ValueError(f"there is no card {name!r}. The known ones are {', '.join(CARDS)}")
    return CARDS[name]


def duration_on(card: Card, op: Op, run_dtype: str) -> int:
    """In nanoseconds."""
    info = op.info
    if info.kind == "wait":
        return 0
    if info.kind in ("upload", "download"):
        return round(2000 + 1e9 * op.bytes / (0.8 * card.link))
    moving, computing = (
        op.bytes / (0.75 * card.bandwidth),
        op.flops / (0.65 * card.peak(info.dtype or run_dtype)),
    )
    return round(2000 * info.n_kernels + 1e9 * max(moving, computing))
