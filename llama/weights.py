"""The weights as the kernels want them, and the checkpoint tensors that each is made of.

Queries, keys and values are all computed from the same input, so their matrices are stacked and one
launch does for three. So are gate and up.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import starmap
from zlib import crc32

import torch

from streamscope.kernels.quantized_weights import Matrix
from streamscope.llama.config import Config
from streamscope.llama.linear import Linear
from streamscope.llama.quantization import quantize
from streamscope.runtime.device import Device
from streamscope.runtime.operations import Shape

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

# Gives the tensor of that name and shape, in host memory.
TensorSource = Callable[[str, Shape], torch.Tensor]


@dataclass(frozen=True)
class Layer:
    """The weights of one decoder layer, in the order of their use. The sizes are those of `Config`."""

    attention_norm: torch.Tensor  # RMSNorm's scale before attention: [hidden_size]
    qkv: Linear  # makes queries, keys and values: [(n_heads + 2 * n_kv_heads) * head_dim, hidden_size]
    attention_out: Linear  # mixes the heads' results: [hidden_size, n_heads * head_dim]
    ffn_norm: torch.Tensor  # RMSNorm's scale before the feed-forward block: [hidden_size]
    gate_up: Linear  # makes the two inputs of SwiGLU: [2 * ffn_size, hidden_size]
    down: Linear  # brings SwiGLU's result back to the width of x: [hidden_size, ffn_size]
    head_norm: torch.Tensor | None = None  # Qwen3's scales for a query head and a key head: [2 * head_dim]


@dataclass(frozen=True)
class Weights:
    """All that a model has learned. To make one token, the device reads nearly all of it once."""

    embedding: Matrix  # a row for each token: [vocab_size, hidden_size]
    layers: list[Layer]
    final_norm: torch.Tensor  # RMSNorm's scale after the last layer: [hidden_size]
    head: Linear  # makes the logits, a score for each token that could come next: [vocab_size, hidden_size]


def _assemble(
    c: Config,
    stack: Callable[[dict[str, Shape]], torch.Tensor],
    stack_matrices: Callable[[dict[str, Shape]], Matrix],
) -> Weights:
    """The one description of the layout. The two functions join the named tensors, one below the other."""
    q_size, kv_size = c.n_heads * c.head_dim, c.n_kv_heads * c.head_dim

    def norm(name: str) -> torch.Tensor:
        return stack({f"{name}.weight": (c.hidden_size,)})

    def linear(block: str, n_inputs: int, has_bias: bool, **n_outputs: int) -> Linear:
        return Linear(
            stack_matrices({f"{block}.{part}.weight": (n, n_inputs) for part, n in n_outputs.items()}),
            stack({f"{block}.{part}.bias": (n,) for part, n in n_outputs.items()}) if has_bias else None,
        )

    def layer(prefix: str) -> Layer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        has_qkv_bias = c.attention_bias or c.qkv_bias
        head_norms: dict[str, Shape] = {f"{attention}.{part}_norm.weight": (c.head_dim,) for part in "qk"}
        return Layer(
            norm(f"{prefix}.input_layernorm"),
            linear(attention, c.hidden_size, has_qkv_bias, q_proj=q_size, k_proj=kv_size, v_proj=kv_size),
            linear(attention, q_size, c.attention_bias, o_proj=c.hidden_size),
            norm(f"{prefix}.post_attention_layernorm"),
            linear(mlp, c.hidden_size, c.mlp_bias, gate_proj=c.ffn_size, up_proj=c.ffn_size),
            linear(mlp, c.ffn_size, c.mlp_bias, down_proj=c.hidden_size),
            stack(head_norms) if c.head_norm else None,
        )

    embedding = stack_matrices({EMBEDDING: (c.vocab_size, c.hidden_size)})
    return Weights(
        embedding,
        [layer(f"model.layers.{i}") for i in range(c.n_layers)],
        norm("model.norm"),
        Linear(embedding if c.tied_embeddings else stack_matrices({HEAD: (c.vocab_size, c.hidden_size)})),
    )


def expected_tensors(config: Config) -> dict[str, Shape]:
    """The name and shape of every tensor that a checkpoint of this config holds."""
    shapes: dict[str, Shape] = {}
    nothing = torch.empty(0)

    def note(parts: dict[str, Shape]) -> torch.Tensor:
        shapes.update(parts)
        return nothing

    _assemble(config, note, note)
    return shapes


def bits_of(name: str, quantization: str) -> int:
    """For one matrix. As in llama.cpp, the head keeps 8: its errors go straight into the logits."""
    return 4 if quantization == "int4" and name not in (EMBEDDING, HEAD) else 8


def as_spread_over(config: Config, device: Device) -> Config:
    """Of several GPUs the first has the embedding and the last the head, so these cannot be one matrix."""
    return replace(config, tied_embeddings=False) if len(device.members) > 1 else config


def home_of(name: str, config: Config, device: Device) -> Device:
    """Where a tensor goes: with its layer."""
    if name.startswith("model.layers."):
        return device.of_layer(int(name.split(".")[2]), config.n_layers)
    return device.members[0 if name == EMBEDDING else -1]


def upload_weights(
    config: Config, source: TensorSource, device: Device, dtype: torch.dtype, quantization: str = "auto"
) -> Weights:
    """One tensor at a time, so that the host never holds a second copy of the model."""

    def read(name: str, shape: Shape) -> torch.Tensor:
        return source(EMBEDDING if name == HEAD and config.tied_embeddings else name, shape)

    def stack(parts: dict[str, Shape]) -> torch.Tensor:
        shapes, home = list(parts.values()), home_of(next(iter(parts)), config, device)
        heights = [shape[0] for shape in shapes]
        stacked = home.empty((sum(heights), *shapes[0][1:]), dtype)
        for rows, (name, shape) in zip(stacked.split(heights), parts.items(), strict=True):
            home.fill(rows, read(name, shape))
        return stacked

    def stack_quantized(parts: dict[str, Shape]) -> Matrix:
        name, (_, width) = next(iter(parts.items()))
        shape, home = (sum(height for height, _ in parts.values()), width), home_of(name, config, device)
        return quantize(starmap(read, parts.items()), shape, bits_of(name, quantization), home)

    stack_matrices = stack if quantization == "auto" else stack_quantized
    return _assemble(as_spread_over(config, device), stack, stack_matrices)


def random_tensors(seed: int = 0) -> TensorSource:
    """Weights that keep activations near one, so that timings are a trained model's. The text is noise."""

    def tensor(name: str, shape: Shape) -> torch.Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        # Seeded by its name, so that a tensor is the same when it is loaded again in another format.
        generator = torch.Generator().manual_seed(crc32(name.encode(), seed))
        bound = (3 / shape[-1]) ** 0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)

    return tensor
