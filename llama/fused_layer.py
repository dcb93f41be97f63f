"""A layer of `forward.py` under `--fuse`: the same arithmetic, with the small kernels inside the products."""

from collections.abc import Iterator
from functools import partial

import torch

from streamscope.kernels.fused import NormProduct, fused_norm, fused_swiglu
from streamscope.kernels.rmsnorm import rmsnorm
from streamscope.kernels.swiglu import swiglu
from streamscope.kernels.tiles import Tiles
from streamscope.llama.buffers import Activations
from streamscope.llama.kv_cache import Cache
from streamscope.llama.linear import Linear, linear
from streamscope.llama.weights import Layer
from streamscope.runtime.launch import Label, Launch


def fused_layer(
    layer: int, w: Layer, a: Activations, cache: Cache, eps: float, tiles: Tiles
) -> Iterator[Launch]:
    label = partial(Label, layer=layer)
    # The fused kernels multiply floats. Where integers are faster, only the residuals are folded in.
    has_integers = a.rounded is not None
    fuse_norm = len(a.x) == 1 and not has_integers  # kernels/norm_products.py says why
    and_norm = "norm + " if fuse_norm else ""

    def normed_product(norm: torch.Tensor, w: Linear) -> NormProduct:
        return NormProduct(a.x, norm, eps, *w) if fuse_norm else NormProduct(a.normed, None, eps, *w)

    if not fuse_norm:
        yield rmsnorm(label("attention norm"), a.normed, a.x, w.attention_norm, eps)
    qkv = normed_product(w.attention_norm, w.qkv)
    # Qwen3 norms whole heads before RoPE, and a program of the product has only a part of one.
    name = label(f"{and_norm}q, k, v + rope")
    if (
        w.head_norm is None
        and not has_integers
        and (with_rope := cache.fused_store(name, a.q, qkv, layer, tiles))
    ):
        yield with_rope
    else:
        if fuse_norm:
            yield fused_norm(label("norm + q, k, v"), a.qkv, qkv, tiles)
        else:
            yield from linear(label("q, k, v"), a.qkv, a.normed, w.qkv, a.rounded, tiles)
        yield cache.store(label("rope, cache"), a.q, a.qkv, layer, w.head_norm)
    yield from cache.attend(label("attention"), a.attended, a.q, layer, tiles)
    yield from linear(
        label("attention out + residual"), a.x, a.attended, w.attention_out, a.rounded, tiles, add=a.x
    )

    if not fuse_norm:
        yield rmsnorm(label("ffn norm"), a.normed, a.x, w.ffn_norm, eps)
    if has_integers:
        yield from linear(label("gate, up"), a.gate_up, a.normed, w.gate_up, a.rounded, tiles)
        yield swiglu(label("swiglu"), a.gated, a.gate_up, tiles)
    else:
        gate_up = normed_product(w.ffn_norm, w.gate_up)
        yield fused_swiglu(label(f"{and_norm}gate, up + swiglu"), a.gated, gate_up, tiles)
    yield from linear(label("down + residual"), a.x, a.gated, w.down, a.rounded, tiles, add=a.x)
