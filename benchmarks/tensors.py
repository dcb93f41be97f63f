"""Our weights under the names that a checkpoint gives them, so that a peer gets the very same numbers."""

from collections.abc import Iterator

import torch

from streamscope.kernels.quantized_weights import Matrix, Quantized
from streamscope.llama.linear import Linear
from streamscope.llama.model import Model
from streamscope.llama.quantization import restore
from streamscope.llama.weights import EMBEDDING, HEAD


def checkpoint_tensors(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    c, weights = model.config, model.weights
    q, kv = c.n_heads * c.head_dim, c.n_kv_heads * c.head_dim

    def plain(matrix: Matrix) -> torch.Tensor:
        return restore(matrix) if isinstance(matrix, Quantized) else matrix

    def unstacked(block: str, linear: Linear, **heights: int) -> Iterator[tuple[str, torch.Tensor]]:
        for kind, stacked in linear._asdict().items():
            if stacked is not None:
                parts = plain(stacked).split(list(heights.values()))
                yield from (
                    (f"{block}.{name}.{kind}", part) for name, part in zip(heights, parts, strict=True)
                )

    yield from [
        (EMBEDDING, plain(weights.embedding)),
        ("model.norm.weight", weights.final_norm),
        (HEAD, plain(weights.head.weight)),
    ]
    for i, layer in enumerate(weights.layers):
        prefix = f"model.layers.{i}"
        yield f"{prefix}.input_layernorm.weight", layer.attention_norm
        yield f"{prefix}.post_attention_layernorm.weight", layer.ffn_norm
        if layer.head_norm is not None:
            names = (f"{prefix}.self_attn.{part}_norm.weight" for part in "qk")
            yield from zip(names, layer.head_norm.chunk(2), strict=True)
        yield from unstacked(f"{prefix}.self_attn", layer.qkv, q_proj=q, k_proj=kv, v_proj=kv)
        yield from unstacked(f"{prefix}.self_attn", layer.attention_out, o_proj=c.hidden_size)
        yield from unstacked(f"{prefix}.mlp", layer.gate_up, gate_proj=c.ffn_size, up_proj=c.ffn_size)
        yield from unstacked(f"{prefix}.mlp", layer.down, down_proj=c.hidden_size)
