"""The Llama decoder, as a list of kernel launches.

Nothing runs here. Each step describes a launch, and the caller decides when it goes on a stream. No
token and no position appears either: the kernels read those from `inputs`, in device memory.
"""

from collections.abc import Iterator
from functools import partial

import torch

from streamscope.kernels.add import add
from streamscope.kernels.decode_attention import merge_attention, split_attention
from streamscope.kernels.embedding import embedding
from streamscope.kernels.flash_attention import flash_attention
from streamscope.kernels.fused import NormProduct, fused_norm, fused_rope, fused_swiglu
from streamscope.kernels.matmul import matmul
from streamscope.kernels.matvec import matvec
from streamscope.kernels.mean_pool import mean_pool
from streamscope.kernels.quantized_embedding import quantized_embedding
from streamscope.kernels.quantized_matmul import quantized_matmul
from streamscope.kernels.quantized_matvec import quantized_matvec
from streamscope.kernels.quantized_weights import Quantized
from streamscope.kernels.rmsnorm import rmsnorm
from streamscope.kernels.rope import rope
from streamscope.kernels.swiglu import swiglu
from streamscope.kernels.tiles import Tiles
from streamscope.llama.batch import Inputs
from streamscope.llama.buffers import Activations, Outputs
from streamscope.llama.kv_cache import KVCache
from streamscope.llama.model import Model
from streamscope.llama.weights import Linear
from streamscope.runtime.launch import Label, Launch


def forward(
    model: Model,
    layers: range,
    inputs: Inputs,
    a: Activations,
    kv_cache: KVCache,
    outputs: Outputs,
    *,
    fuse: bool,
    tiles: Tiles | None = None,
) -> Iterator[Launch]:
    """One micro-batch through these layers: with the embedding before layer 0, the head after the last."""
    weights, eps, tiles = model.weights, model.config.norm_eps, tiles or model.tiles
    angles = kv_cache.angles[layers.start]
    fuse_norm = fuse and len(a.x) == 1  # kernels/norm_products.py says why
    and_norm = "norm + " if fuse_norm else ""

    def linear(
        label: Label, out: torch.Tensor, x: torch.Tensor, w: Linear, residual: torch.Tensor | None = None
    ) -> Launch:
        if isinstance(w.weight, Quantized):
            product = quantized_matvec if x.shape[0] == 1 else quantized_matmul
            return product(label, out, x, w.weight, tiles, w.bias, residual)
        return (matvec if x.shape[0] == 1 else matmul)(label, out, x, w.weight, tiles, w.bias, residual)

    def normed_product(norm: torch.Tensor, w: Linear) -> NormProduct:
        return NormProduct(a.x, norm, eps, *w) if fuse_norm else NormProduct(a.normed, None, eps, *w)

    def add_to_x(label: Label, x: torch.Tensor, w: Linear) -> Iterator[Launch]:
        if fuse:
            yield linear(label._replace(name=f"{label.name} + residual"), a.x, x, w, residual=a.x)
        else:
            yield linear(label, a.delta, x, w)
            yield add(label._replace(name="residual"), a.x, a.delta, tiles)

    if layers.start == 0:
        if isinstance(weights.embedding, Quantized):
            yield quantized_embedding(Label("embedding"), a.x, weights.embedding, inputs.tokens, tiles)
        else:
            yield embedding(Label("embedding"), a.x, weights.embedding, inputs.tokens, tiles)

    for layer in layers:
        w, cache, label = weights.layers[layer], kv_cache.of_layer(layer, inputs), partial(Label, layer=layer)

        # Attention: each token gathers from the tokens before it.
        if not fuse_norm:
            yield rmsnorm(label("attention norm"), a.normed, a.x, w.attention_norm, eps)
        if fuse and w.head_norm is None:
            qkv = normed_product(w.attention_norm, w.qkv)
            yield fused_rope(label(f"{and_norm}q, k, v + rope"), a.q, cache, qkv, *angles, tiles)
        else:
            if fuse_norm:
                yield fused_norm(
                    label("norm + q, k, v"), a.qkv, normed_product(w.attention_norm, w.qkv), tiles
                )
            else:
                yield linear(label("q, k, v"), a.qkv, a.normed, w.qkv)
            yield rope(label("rope, cache"), a.q, cache, a.qkv, *angles, w.head_norm, eps)
        if len(a.x) == 1:
            yield split_attention(label("attention"), a.partials, a.q, cache, tiles)
            yield merge_attention(label("attention merge"), a.attended, a.partials)
        else:
            yield flash_attention(label("attention"), a.attended, a.q, cache, tiles)
        yield from add_to_x(label("attention out"), a.attended, w.attention_out)

        # Feed-forward: each token on its own.
        if not fuse_norm:
            yield rmsnorm(label("ffn norm"), a.normed, a.x, w.ffn_norm, eps)
        if fuse:
            gate_up = normed_product(w.ffn_norm, w.gate_up)
            yield fused_swiglu(label(f"{and_norm}gate, up + swiglu"), a.gated, gate_up, tiles)
        else:
            yield linear(label("gate, up"), a.gate_up, a.normed, w.gate_up)
            yield swiglu(label("swiglu"), a.gated, a.gate_up, tiles)
        yield from add_to_x(label("down"), a.gated, w.down)

    if layers.stop == model.config.n_layers:
        yield rmsnorm(Label("final norm"), a.final, a.x, weights.final_norm, eps)
        if outputs.mean is not None:
            yield mean_pool(
                Label("mean"), outputs.mean, a.final, inputs.rows_before, inputs.batch_size, tiles
            )
        if outputs.rows is not None:
            # The head is the largest matrix, so it runs only on the rows that were asked for.
            yield embedding(Label("pick outputs"), outputs.rows, a.final, inputs.output_rows, tiles)
            if outputs.logits is not None:
                yield linear(Label("head"), outputs.logits, outputs.rows, weights.head)
