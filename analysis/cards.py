"""Some GPUs' published figures, and how long an operation would take on each. See docs/prediction.md.

A kernel must move its bytes and do its arithmetic. It does both at once, so the slower one sets its time.
"""

from typing import NamedTuple

from streamscope.tracing.recording import Recording
from streamscope.tracing.track import NEVER, Op

_DTYPES = "float64", "float32", "tf32", "float16", "bfloat16", "float8", "int8"


class Card(NamedTuple):
    name: str
    title: str
    bandwidth: float  # of its memory, in bytes/s
    link: float  # PCIe, in bytes/s each way
    clock: float  # in Hz
    teraflops: tuple[float, ...]  # for each of `_DTYPES`, or 0 if it has no tensor cores for that

    def peak(self, dtype: str) -> float:
        """In FLOP/s. What the tensor cores cannot do is done in float32."""
        return 1e12 * (dict(zip(_DTYPES, self.teraflops, strict=True)).get(dtype) or self.teraflops[1])


# NVIDIA's figures for dense products with sums in float32. The H100 and the A100 are the SXM ones of 80 GB.
CARDS = {
    card.name: card
    for card in (
        Card("h100", "H100", 3350e9, 64e9, 1.98e9, (67, 67, 495, 989, 989, 1979, 1979)),
        Card("a100", "A100", 2039e9, 32e9, 1.41e9, (19.5, 19.5, 156, 312, 312, 0, 624)),
        Card("rtx4090", "RTX 4090", 1008e9, 32e9, 2.52e9, (1.3, 82.6, 82.6, 165, 165, 330, 661)),
        Card("t4", "T4", 320e9, 16e9, 1.59e9, (0.25, 8.1, 0, 65, 0, 0, 130)),
    )
}


class Model(NamedTuple):
    """How far real kernels fall short of those figures. `scripts/check_cards.py` checks these on profiles."""

    memory: float = 0.8  # the share of the bandwidth that a kernel reaches
    tensor_cores: float = 0.7  # the share of their peak
    irregular: float = 1.7  # how many times slower that pattern is
    unaligned: float = 3.2
    floor: float = 4000  # cycles, to start a kernel and to end it
    tiled_floor: float = 12000  # a product of matrices, or attention, must also fill its pipeline


MODEL = Model()
# The profiles say too little to fit these.
_PLAIN_CORES = 0.85  # the share of the float32 peak that a product reaches
_ATTENTION = 160e12  # FLOP/s at most. torch's kernels for it gain little from cards after the A100
_PINNED = 0.75  # the share of the link that a copy reaches
_PAGEABLE = 10e9  # bytes/s. The host must first copy such memory into a pinned buffer


def card_named(name: str) -> Card:
    if name not in CARDS:
        raise ValueError(f"there is no card {name!r}. The known ones are {', '.join(CARDS)}")
    return CARDS[name]


def duration_on(card: Card, op: Op, run_dtype: str, model: Model = MODEL) -> int:
    """In nanoseconds. A profile's kernel with no shapes keeps its measured time."""
    info, n_bytes, flops = op.info, op.bytes, op.flops
    if info.kind == "wait":
        return 0
    if info.full_name and not n_bytes:
        return op.duration
    if info.kind in ("upload", "download"):
        seconds = n_bytes / (_PAGEABLE if info.memory == "pageable" else _PINNED * card.link)
    elif info.dtype == "cycles":  # `torch.cuda._sleep`
        seconds = flops / card.clock
    else:
        slowdown = {"": 1, "irregular": model.irregular, "unaligned": model.unaligned}[info.pattern]
        n_moved = 2 * n_bytes if info.kind == "copy" else n_bytes  # each is read and written
        peak = card.peak(info.dtype or run_dtype)
        speed = max(model.tensor_cores * peak / slowdown, _PLAIN_CORES * min(peak, card.peak("float32")))
        if info.family == "attention":
            speed = min(speed, model.tensor_cores * peak, _ATTENTION)
        seconds = max(n_moved * slowdown / (model.memory * card.bandwidth), flops / speed)
    is_tiled = info.family != "small" and flops > 4 * n_bytes  # a matrix times a vector has less
    floor = info.n_kernels * (model.tiled_floor if is_tiled else model.floor) / card.clock
    return round(1e9 * (floor + seconds))


def share_without_shapes(recording: Recording) -> float:
    """Of the kernels' time: the part whose bytes and FLOP are not known."""
    kernels = [op for op in recording.ops_running(0, NEVER) if op.info.kind in ("kernel", "graph")]
    unknown = sum(op.duration for op in kernels if not (op.bytes or op.flops))
    return unknown / max(1, sum(op.duration for op in kernels))
