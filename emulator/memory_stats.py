"""What torch's allocator would count. `memory_allocated`, `memory_summary` and the rest all read this.

Nothing is cached here, so all that is reserved is allocated, and each block is a segment of its own.
"""

from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

_SMALLEST_BLOCK, LARGEST_SMALL_BLOCK = 512, 1 << 20
_POOLS = "all", "small_pool", "large_pool"
# Each of torch's statistics, and which of a pool's tallies it is.
_STATISTICS = {
    **dict.fromkeys(["allocated_bytes", "active_bytes", "reserved_bytes"], 0),
    "requested_bytes": 1,
    **dict.fromkeys(["allocation", "active", "segment"], 2),
    **dict.fromkeys(["inactive_split", "inactive_split_bytes"], 3),
}
_NEVER_HAPPEN = "num_alloc_retries num_ooms num_sync_all_streams num_oom_rejections"


@dataclass(slots=True)
class Tally:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0


# For each pool: the bytes of its blocks, the bytes that were asked for, the blocks, and what is always 0.
_tallies = {pool: (Tally(), Tally(), Tally(), Tally()) for pool in _POOLS}


@lru_cache(4096)  # this is part of every launch
def _changes(n_requested: int) -> tuple[int, list[tuple[Tally, int]]]:
    n_bytes = -(-n_requested // _SMALLEST_BLOCK) * _SMALLEST_BLOCK
    pool = _tallies["small_pool" if n_bytes <= LARGEST_SMALL_BLOCK else "large_pool"]
    amounts = n_bytes, n_requested, int(n_bytes > 0)
    return n_bytes, [*zip(_tallies["all"], amounts, strict=False), *zip(pool, amounts, strict=False)]


def note_allocated(n_requested: int) -> int:
    """Returns the size of the block."""
    n_bytes, changes = _changes(n_requested)
    for tally, amount in changes:
        tally.current += amount
        tally.allocated += amount
        if tally.current > tally.peak:
            tally.peak = tally.current
    return n_bytes


def note_freed(n_requested: int) -> None:
    for tally, amount in _changes(n_requested)[1]:
        tally.current -= amount
        tally.freed += amount


def as_nested_dict(device: Any = None) -> dict[str, Any]:
    blocks = _tallies["all"][2]
    return {
        **{name: {pool: asdict(_tallies[pool][i]) for pool in _POOLS} for name, i in _STATISTICS.items()},
        **{name: asdict(Tally()) for name in ("oversize_allocations", "oversize_segments")},
        **dict.fromkeys(_NEVER_HAPPEN.split(), 0),
        "num_device_alloc": blocks.allocated,
        "num_device_free": blocks.freed,
        "max_split_size": -1,
    }


def reset_peaks(device: Any = None) -> None:
    for pool in _tallies.values():
        for tally in pool:
            tally.peak = tally.current


def reset_totals(device: Any = None) -> None:
    for pool in _tallies.values():
        for tally in pool:
            tally.allocated = tally.freed = 0
