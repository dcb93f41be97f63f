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
from streamscope.kernels.fused import fused_rope, fused_swiglu
from streamscope.kernels.matmul import matmul
from streamscope.kernels.matvec import matvec
from streamscope.kernels.mean_pool import mean_pool
from streamscope.kernels.rmsnorm import rmsnorm
from streamscope.kernels.rope import rope
from streamscope.kernels.swiglu import swiglu
from streamscope.kernels.tiles import TILES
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
) -> Iterator[Launch]:
    """One micro-batch through these layers: with the embedding before layer 0, the head after the last."""
    weights, eps, tiles = model.weights, model.config.norm_eps, TILES[model.device.kind]
    angles, product = (kv_cache.cos, kv_cache.sin), matvec if len(a.x) == 1 else matmul

    def linear(label: Label, out: torch.Tensor, x: torch.Tensor, w: Linear) -> Launch:
        return product(label, out, x, w.weight, tiles, w.bias)

    def add_to_x(label: Label, x: torch.Tensor, w: Linear) -> Iterator[Launch]:
        if fuse:
            yield product(
                label._replace(name=f"{label.name} + residual"), a.x, x, w.weight, tiles, w.bias, a.x
            )
        else:
            yield linear(label, a.delta, x, w)
            yield add(label._replace(name="residual"), a.x, a.delta, tiles)

    if layers.start == 0:
        yield embedding(Label("embedding"), a.x, weights.embedding, inputs.tokens, tiles)

    for layer in layers:
        w, cache, label = weights.layers[layer], kv_cache.of_layer(layer, inputs), partial(Label, layer=layer)

        # Attention: each token gathers from the tokens before it.
        if fuse:
            name = label("norm + q, k, v + rope")
            yield fused_rope(name, a.q, cache, a.x, w.attention_norm, eps, *w.qkv, *angles, tiles)
        else:
            yield rmsnorm(label("attention norm"), a.normed, a.x, w.attention_norm, eps)
            yield linear(label("q, k, v"), a.qkv, a.normed, w.qkv)
            yield rope(label("rope, cache"), a.q, cache, a.qkv, *angles)
        if len(a.x) == 1:
            yield split_attention(label("attention"), a.partials, a.q, cache, tiles)
            yield merge_attention(label("attention merge"), a.attended, a.partials)
        else:
            yield flash_attention(label("attention"), a.attended, a.q, cache, tiles)
        yield from add_to_x(label("attention out"), a.attended, w.attention_out)

        # Feed-forward: each token on its own.
        if fuse:
            name = label("norm + gate, up + swiglu")
            yield fused_swiglu(name, a.gated, a.x, w.ffn_norm, eps, *w.gate_up, tiles)
        else:
            yield rmsnorm(label("ffn norm"), a.normed, a.x, w.ffn_norm, eps)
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
                head = matvec if len(outputs.rows) == 1 else matmul
                yield head(Label("head"), outputs.logits, outputs.rows, weights.head.weight, tiles)
