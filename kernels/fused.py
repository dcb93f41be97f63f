"""Fusion: RMSNorm, a matrix product and what follows it, in one launch.

A small kernel costs a launch, and a trip to memory and back, for almost no work. So the norm moves into
the product's loads, and RoPE or SwiGLU into its stores. Both combine two outputs that lie far apart, so a
program computes two tiles of the product. No arithmetic is written here: it is the plain kernels' own
helpers, which Triton inlines.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.norm_products import two_products
from streamscope.kernels.quantized_weights import GROUP, Matrix, Quantized
from streamscope.kernels.rope import rotate_and_store
from streamscope.kernels.swiglu import gated
from streamscope.kernels.tiles import Tiles, cdiv, next_power_of_2
from streamscope.runtime.launch import Label, Launch, size_of


@triton.jit(do_not_specialize=["n_rows"])
def fused_swiglu_kernel(
    out_ptr: tl.tensor,  # [n_rows, WIDTH]
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,  # [2 * WIDTH, K]: gate, then up
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < n_rows, offs_n < WIDTH
    gate, up = two_products(
        x_ptr, norm_ptr, eps, weight_ptr, scales_ptr, bias_ptr, offs_m, mask_m, offs_n, mask_n,
        WIDTH, K, BITS, BAND, BLOCK_K,
    )  # fmt: skip
    tl.store(out_ptr + offs_m * WIDTH + offs_n[None, :], gated(gate, up), mask=mask_m & mask_n[None, :])


@triton.jit(do_not_specialize=["n_cells", "n_rows"])
def fused_rope_kernel(
    q_ptr: tl.tensor,
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,  # [(N_HEADS + 2 * N_KV_HEADS) * HEAD_DIM, K]
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    first_cell_ptr: tl.tensor,
    position_ptr: tl.tensor,
    n_cells: tl.tensor,
    n_rows: tl.tensor,
    N_HEADS: tl.constexpr,
    N_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    pairs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    head = tl.program_id(2).to(tl.int64)
    mask_m, mask_n, offs_n = tokens < n_rows, pairs < HALF, head * HEAD_DIM + pairs
    x, y = two_products(
        x_ptr, norm_ptr, eps, weight_ptr, scales_ptr, bias_ptr, tokens, mask_m, offs_n, mask_n,
        HALF, K, BITS, BAND, BLOCK_K,
    )  # fmt: skip
    positions = tl.load(position_ptr) + tokens
    rotate_and_store(
        x, y, tokens, head, pairs[None, :], mask_m & mask_n[None, :], q_ptr, cos_ptr, sin_ptr, keys_ptr,
        values_ptr, positions, tl.load(first_cell_ptr) + positions, n_cells, N_HEADS, N_KV_HEADS, HEAD_DIM,
    )  # fmt: skip


@triton.jit(do_not_specialize=["n_rows"])
def fused_norm_kernel(
    out_ptr: tl.tensor,  # [n_rows, 2 * HALF]
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,  # [2 * HALF, K]
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    n_rows: tl.tensor,
    HALF: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m, mask_n = offs_m < n_rows, offs_n < HALF
    near, far = two_products(
        x_ptr, norm_ptr, eps, weight_ptr, scales_ptr, bias_ptr, offs_m, mask_m, offs_n, mask_n,
        HALF, K, BITS, BAND, BLOCK_K,
    )  # fmt: skip
    to, mask = out_ptr + offs_m * 2 * HALF + offs_n[None, :], mask_m & mask_n[None, :]
    tl.store(to, near, mask=mask)
    tl.store(to + HALF, far, mask=mask)


class NormProduct(NamedTuple):
    """rmsnorm(x) @ weight.T + bias: what each of these kernels begins with."""

    x: torch.Tensor
    norm: torch.Tensor | None  # None for several rows, which `rmsnorm` has normed already
    eps: float
    weight: Matrix
    bias: torch.Tensor | None

    @property
    def args(self) -> tuple[torch.Tensor | float | None, ...]:
        weight = self.weight[:2] if isinstance(self.weight, Quantized) else (self.weight, None)
        return self.x, self.norm, self.eps, *weight, self.bias

    def blocks(self, width: int, tiles: Tiles) -> dict[str, int]:
        """For two tiles that are each at most this wide."""
        (n_rows, k), weight = self.x.shape, self.weight
        is_quantized = isinstance(weight, Quantized)
        if n_rows == 1:
            m, n, block_k = 1, *(tiles.quantized_matvec_for(k) if is_quantized else tiles.matvec_for(k))
        else:
            m, n, block_k, *_ = tiles.matmul_for(n_rows, is_quantized=is_quantized)
            if is_quantized:
                m, block_k = min(m, tiles.fused_quantized_tokens), GROUP.value
        layout = weight.constants if isinstance(weight, Quantized) else {"BITS": 0, "BAND": 0}
        return {"K": k, **layout, "BLOCK_M": m, "BLOCK_N": min(n, next_power_of_2(width)), "BLOCK_K": block_k}

    def launch(
        self,
        label: Label,
        kernel: object,
        grid: tuple[int, ...],
        args: tuple[torch.Tensor | float | None, ...],
        constants: dict[str, int],
        n_bytes_stored: int,
        tiles: Tiles,
    ) -> Launch:
        n_rows, (n, k) = self.x.shape[0], self.weight.shape
        n_tiles = 4  # the two results, and beside them cos and sin, or the results of a quantized group
        tile = tiles.matmul_for(n_rows)._replace(m=constants["BLOCK_M"], n=constants["BLOCK_N"])
        one_row_warps = tiles.quantized_matvec_warps if constants["BITS"] else tiles.matvec_warps
        return Launch(
            label,
            kernel,
            grid=(cdiv(n_rows, constants["BLOCK_M"]), *grid),
            args=(*args, n_rows),
            constants={**constants},
            family="product",
            bytes=n_bytes_stored + self.weight.nbytes + size_of(self.x, self.norm, self.bias),
            flops=2 * n_rows * n * k,
            num_warps=one_row_warps if n_rows == 1 else tile.warps_for(n_tiles),
        )


def fused_swiglu(label: Label, out: torch.Tensor, product: NormProduct, tiles: Tiles) -> Launch:
    """`rmsnorm`, the product and `swiglu`."""
    width = out.shape[1]
    constants = {"WIDTH": width, **product.blocks(width, tiles)}
    grid = (cdiv(width, constants["BLOCK_N"]),)
    return product.launch(
        label, fused_swiglu_kernel, grid, (out, *product.args), constants, out.nbytes, tiles
    )


def fused_rope(
    label: Label,
    q: torch.Tensor,
    cache: LayerCache,
    product: NormProduct,
    cos: torch.Tensor,
    sin: torch.Tensor,
    tiles: Tiles,
) -> Launch:
    """`rmsnorm`, the product and `rope`."""
    n_rows, n_heads, head_dim = q.shape
    n_kv_heads, n_cells, _ = cache.keys.shape
    constants = {"N_HEADS": n_heads, "N_KV_HEADS": n_kv_heads, "HEAD_DIM": head_dim}
    constants |= product.blocks(head_dim // 2, tiles)
    grid = cdiv(head_dim // 2, constants["BLOCK_N"]), n_heads + 2 * n_kv_heads
    args, n_bytes = (q, *product.args, cos, sin, *cache, n_cells), q.nbytes + n_rows * cache.bytes_per_token
    return product.launch(label, fused_rope_kernel, grid, args, constants, n_bytes, tiles)


def fused_norm(label: Label, out: torch.Tensor, product: NormProduct, tiles: Tiles) -> Launch:
    """Only `rmsnorm` and the product. Qwen3's RoPE needs a whole head, which is too much for one program."""
    half = out.shape[1] // 2
    constants = {"HALF": half, **product.blocks(half, tiles)}
    grid = (cdiv(half, constants["BLOCK_N"]),)
    return product.launch(label, fused_norm_kernel, grid, (out, *product.args), constants, out.nbytes, tiles)
