"""What each exercise has to compute, in plain torch. Like the kernels, these write into their arguments."""

import torch
from torch import Tensor


def residual_add(x: Tensor, delta: Tensor) -> None:
    x += delta


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out[:] = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def product(out: Tensor, x: Tensor, weight: Tensor) -> None:
    out[:] = x @ weight.T


def rope_and_cache(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    first_cell: Tensor,
    position: Tensor,
) -> None:
    (n_tokens, n_heads, _), n_kv_heads = q.shape, len(keys)
    positions = position + torch.arange(n_tokens)
    x, y = qkv.chunk(2, dim=-1)
    cos, sin = cos[positions, None], sin[positions, None]
    rotated = torch.cat([x * cos - y * sin, x * sin + y * cos], dim=-1)
    q[:] = rotated[:, :n_heads]
    keys[:, first_cell + positions] = rotated[:, n_heads:-n_kv_heads].transpose(0, 1)
    values[:, first_cell + positions] = qkv[:, -n_kv_heads:].transpose(0, 1)


def flash_attention(
    out: Tensor, q: Tensor, keys: Tensor, values: Tensor, first_cell: Tensor, position: Tensor
) -> None:
    n_tokens, n_heads, head_dim = q.shape
    key_positions = torch.arange(int(position) + n_tokens)
    keys, values = (
        cache[:, first_cell + key_positions].repeat_interleave(n_heads // len(cache), dim=0)
        for cache in (keys, values)
    )
    scores = q.transpose(0, 1) @ keys.mT * head_dim**-0.5
    is_later = key_positions > key_positions[-n_tokens:, None]
    out[:] = (scores.masked_fill(is_later, -torch.inf).softmax(-1) @ values).transpose(0, 1)


def merge_attention(out: Tensor, acc: Tensor, maximum: Tensor, total: Tensor) -> None:
    correction = torch.exp(maximum - maximum.amax(1, keepdim=True))
    out[:] = (acc * correction[:, :, None]).sum(1) / (total * correction).sum(1, keepdim=True)


def fused_swiglu(out: Tensor, x: Tensor, norm: Tensor, eps: float, weight: Tensor) -> None:
    normed = torch.empty_like(x)
    rms_norm(normed, x, norm, eps)
    gate, up = (weight @ normed).chunk(2)
    out[:] = gate * torch.sigmoid(gate) * up


def int8_matrix_vector(out: Tensor, x: Tensor, words: Tensor, scales: Tensor) -> None:
    words, scales = (each.transpose(1, 2).flatten(0, 1)[: len(out)] for each in (words, scales))  # by row
    integers = (words[:, :, None] >> torch.arange(0, 32, 8) & 255) - 128
    weight = integers.flatten(1) * scales.repeat_interleave(32, dim=1)
    out[:] = weight[:, : len(x)] @ x


def swiglu(out: Tensor, gate_up: Tensor) -> None:
    gate, up = gate_up.chunk(2, dim=1)
    out[:] = gate * torch.sigmoid(gate) * up


def paged_attention(
    out: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    table_starts: Tensor,
    block_tables: Tensor,
    block_size: int,
) -> None:
    for i, length in enumerate(lengths.tolist()):
        positions = torch.arange(length)
        cells = block_tables[table_starts[i] + positions // block_size] * block_size + positions % block_size
        in_order = keys[:, cells], values[:, cells]
        flash_attention(out[i : i + 1], q[i : i + 1], *in_order, torch.tensor(0), positions[-1])
