"""The Llama decoder, as a list of kernel launches.

Nothing runs here. Each step describes a launch, and the caller decides when it goes on a stream. A step
writes into the argument after its label. No token id and no position appears: the kernels read those from
device memory. The shapes are for T tokens, with the sizes of `Config`.
"""

from collections.abc import Iterator
from functools import partial

import torch

from streamscope.kernels.add import add
from streamscope.kernels.mean_pool import mean_pool
from streamscope.kernels.rmsnorm import rmsnorm
from streamscope.kernels.swiglu import swiglu
from streamscope.kernels.tiles import Tiles
from streamscope.llama.buffers import Activations, Outputs
from streamscope.llama.fused_layer import fused_layer
from streamscope.llama.kv_cache import Cache
from streamscope.llama.linear import linear, pick_rows
from streamscope.llama.model import Model
from streamscope.runtime.launch import Label, Launch


def forward(
    model: Model,
    layers: range,  # all of them, unless the model is split into stages
    tokens: torch.Tensor,  # their ids: [T]
    a: Activations,
    cache: Cache,
    outputs: Outputs,
    tiles: Tiles,
    *,
    fuse: bool = False,
) -> Iterator[Launch]:
    """One micro-batch through these layers: with the embedding before layer 0, the head after the last."""
    weights, eps = model.weights, model.config.norm_eps

    if layers.start == 0:
        # Each token starts as its row of the embedding table. x: [T, hidden_size]
        yield pick_rows(Label("embedding"), a.x, weights.embedding, tokens, tiles)

    for layer in layers:
        w, label = weights.layers[layer], partial(Label, layer=layer)
        if fuse:
            yield from fused_layer(layer, w, a, cache, eps, tiles)
            continue

        # Scale each row of x to a mean square of one. normed: [T, hidden_size]
        yield rmsnorm(label("attention norm"), a.normed, a.x, w.attention_norm, eps)
        # Make the queries, keys and values in one product. qkv: [T, (n_heads + 2 * n_kv_heads) * head_dim]
        yield from linear(label("q, k, v"), a.qkv, a.normed, w.qkv, a.rounded, tiles)
        # Rotate queries and keys by their position, and store keys and values. q: [T, n_heads, head_dim]
        yield cache.store(label("rope, cache"), a.q, a.qkv, layer, w.head_norm)
        # Each token gathers values from itself and the tokens before it. attended: [T, n_heads * head_dim]
        yield from cache.attend(label("attention"), a.attended, a.q, layer, tiles)
        # Mix the heads' results, and add that to x. delta: [T, hidden_size]
        yield from linear(label("attention out"), a.delta, a.attended, w.attention_out, a.rounded, tiles)
        yield add(label("residual"), a.x, a.delta, tiles)

        # The feed-forward block works on each token alone. It too begins with a norm.
        yield rmsnorm(label("ffn norm"), a.normed, a.x, w.ffn_norm, eps)
        # Widen each row twice, in one product. gate_up: [T, 2 * ffn_size]
        yield from linear(label("gate, up"), a.gate_up, a.normed, w.gate_up, a.rounded, tiles)
        # SwiGLU: silu(gate) * up. gated: [T, ffn_size]
        yield swiglu(label("swiglu"), a.gated, a.gate_up, tiles)
        # Narrow it again, and add that to x. delta: [T, hidden_size]
        yield from linear(label("down"), a.delta, a.gated, w.down, a.rounded, tiles)
        yield add(label("residual"), a.x, a.delta, tiles)

    if layers.stop < model.config.n_layers:
        return  # the next stage goes on from x

    # The last norm gives the embeddings. final: [T, hidden_size]
    yield rmsnorm(Label("final norm"), a.final, a.x, weights.final_norm, eps)
    if mean := outputs.mean:
        yield mean_pool(Label("mean"), mean.result, a.final, mean.rows_before, mean.batch_size, tiles)
    yield from head(model, a, outputs, tiles)


def head(model: Model, a: Activations, outputs: Outputs, tiles: Tiles) -> Iterator[Launch]:
    if outputs.rows is not None:
        # The head is the largest matrix, so keep only the wanted tokens. rows: [outputs, hidden_size]
        yield pick_rows(Label("pick outputs"), outputs.rows, a.final, outputs.indices, tiles)
        if outputs.logits is not None:
            # Score every token that could come next. logits: [outputs, vocab_size]
            yield from linear(
                Label("head"), outputs.logits, outputs.rows, model.weights.head, a.rounded, tiles
            )
