"""RoPE and the KV cache. The page of the same name explains what this prints."""

import torch
import triton
import triton.language as tl

from streamscope.llama.config import RopeConfig
from streamscope.llama.kv_cache import rope_tables
from streamscope.runtime.plain_launch import enable_plain_launches
from streamscope.tutorials.script import run_lesson

HEAD_DIM, CELLS = 64, 1024


@triton.jit
def rotate_kernel(
    cache_ptr: tl.tensor,
    head_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    position_ptr: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """Rotate one head for its position, and put it into that position's cell."""
    position = tl.load(position_ptr)
    pairs = tl.arange(0, HALF)
    x, y = tl.load(head_ptr + pairs), tl.load(head_ptr + HALF + pairs)
    cos, sin = tl.load(cos_ptr + position * HALF + pairs), tl.load(sin_ptr + position * HALF + pairs)
    cell = cache_ptr + position * 2 * HALF
    tl.store(cell + pairs, x * cos - y * sin)
    tl.store(cell + HALF + pairs, x * sin + y * cos)


def main() -> None:
    device = enable_plain_launches()
    cos, sin = (table.to(device) for table in rope_tables(RopeConfig(theta=10000.0), HEAD_DIM, CELLS))
    query, key = torch.randn(2, HEAD_DIM, generator=torch.Generator().manual_seed(0)).to(device)
    queries, keys = torch.zeros(2, CELLS, HEAD_DIM, device=device)
    position = torch.zeros(1, dtype=torch.int32, device=device)

    def write(cache: torch.Tensor, head: torch.Tensor, at: int) -> None:
        position.fill_(at)
        rotate_kernel[(1,)](cache, head, cos, sin, position, HALF=HEAD_DIM // 2)

    for at in (2, 102, 1002):
        write(keys, key, at)
    print(f"cells of the cache that were written: {keys.any(dim=1).nonzero().flatten().tolist()}\n")

    print(f"{'query at':>8}{'key at':>8}{'distance':>10}{'score':>9}")
    for query_at, key_at in [(5, 2), (105, 102), (1005, 1002), (105, 2), (1005, 2)]:
        write(queries, query, query_at)
        print(f"{query_at:8}{key_at:8}{query_at - key_at:10}{queries[query_at] @ keys[key_at]:9.3f}")


if __name__ == "__main__":
    run_lesson(main)
