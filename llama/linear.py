"""A weight matrix, and the choice of the kernel that reads it: by its format, and by the batch's size."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from streamscope.kernels.embedding import embedding
from streamscope.kernels.integer_matmul import Rounded, integer_matmul, round_to_bytes
from streamscope.kernels.matmul import matmul
from streamscope.kernels.matvec import matvec
from streamscope.kernels.quantized_embedding import quantized_embedding
from streamscope.kernels.quantized_matmul import quantized_matmul
from streamscope.kernels.quantized_matvec import quantized_matvec
from streamscope.kernels.quantized_weights import Matrix, Quantized
from streamscope.kernels.tiles import Tiles
from streamscope.runtime.launch import Label, Launch


class Linear(NamedTuple):
    """A matrix product: y = x @ weight.T + bias."""

    weight: Matrix  # [outputs, inputs]
    bias: torch.Tensor | None = None  # [outputs]


def linear(
    label: Label,
    out: torch.Tensor,
    x: torch.Tensor,
    w: Linear,
    rounded: Rounded | None,  # room for x in 8 bits
    tiles: Tiles,
    add: torch.Tensor | None = None,
) -> Iterator[Launch]:
    """out = x @ weight.T + bias + add. One token is limited by memory, so it has kernels of its own."""
    if not isinstance(w.weight, Quantized):
        yield (matvec if len(x) == 1 else matmul)(label, out, x, w.weight, tiles, w.bias, add)
    elif rounded and tiles.integer_matmul:
        yield round_to_bytes(label._replace(name="round to 8 bits"), rounded, x)
        yield integer_matmul(label, out, rounded, w.weight, tiles.integer_matmul, w.bias, add)
    else:
        product = quantized_matvec if len(x) == 1 else quantized_matmul
        yield product(label, out, x, w.weight, tiles, w.bias, add)


def pick_rows(label: Label, out: torch.Tensor, table: Matrix, rows: torch.Tensor, tiles: Tiles) -> Launch:
    """out = table[rows]."""
    if isinstance(table, Quantized):
        return quantized_embedding(label, out, table, rows, tiles)
    return embedding(label, out, table, rows, tiles)
