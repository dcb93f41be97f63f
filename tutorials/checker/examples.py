"""Launches of our own kernels on made-up data, of any size. The checker gives a learner's the same data."""

from dataclasses import replace
from itertools import accumulate

import torch
from torch.nn.functional import pad

from streamscope.kernels.add import add
from streamscope.kernels.decode_attention import Partials, merge_attention
from streamscope.kernels.flash_attention import flash_attention
from streamscope.kernels.fused import NormProduct, fused_swiglu
from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.matmul import matmul
from streamscope.kernels.matvec import matvec
from streamscope.kernels.paged_attention import paged_chunk_attention
from streamscope.kernels.paged_cache import PagedLayer, Paging
from streamscope.kernels.quantized_matvec import quantized_matvec
from streamscope.kernels.rmsnorm import rmsnorm
from streamscope.kernels.rope import rope
from streamscope.kernels.swiglu import swiglu
from streamscope.kernels.tiles import cdiv, tiles_for
from streamscope.llama.quantization import quantize
from streamscope.runtime.device import Device
from streamscope.runtime.launch import Label, Launch

_OURS = Label("ours")
_FP32 = torch.float32


class Examples:
    """Each tensor has the dtype that it has in a model of `dtype`. What must not be read holds NaN.

    Extreme values are chosen so that no large numbers cancel: rounding alone must never fail an answer.
    """

    def __init__(self, device: Device, dtype: torch.dtype, *, is_extreme: bool = False) -> None:
        self._device, self._dtype, self._tiles = device, dtype, tiles_for(device.architecture, dtype)
        self._generator, self._is_extreme = torch.Generator().manual_seed(0), is_extreme

    def add(self, rows: int, width: int) -> Launch:
        x, delta = (self._up(self._spread(rows, width), _FP32) for _ in range(2))
        return add(_OURS, x, delta, self._tiles)

    def rmsnorm(self, rows: int, width: int, eps: float) -> Launch:
        x = self._random(rows, width) * torch.logspace(-2.5, 2.5, rows)[:, None]  # eps matters in the first
        if self._is_extreme:
            x[0], x[-1] = 0, x[-1] * 1e10
        weight = self._up(self._spread(width))
        return rmsnorm(_OURS, self._blank(rows, width), self._up(x, _FP32), weight, eps)

    def matvec(self, n: int, k: int) -> Launch:
        x, weight = map(self._up, self._factors(1, n, k))
        return matvec(_OURS, self._blank(1, n, dtype=_FP32), x, weight, self._tiles)

    def matmul(self, m: int, n: int, k: int) -> Launch:
        x, weight = map(self._up, self._factors(m, n, k))
        return matmul(_OURS, self._blank(m, n, dtype=_FP32), x, weight, self._tiles)

    def rope(
        self, tokens: int, position: int, first_cell: int, heads: int, kv_heads: int, head_dim: int
    ) -> Launch:
        rotated = self._random(tokens, (heads + kv_heads) * head_dim) * (100 if self._is_extreme else 1)
        qkv = self._up(torch.cat([rotated, self._spread(tokens, kv_heads * head_dim)], dim=1), _FP32)
        angles = 3 * self._random(position + tokens + position % 3, head_dim // 2)
        cos, sin = self._up(angles.cos(), _FP32), self._up(angles.sin(), _FP32)
        both = self._cells(first_cell, position + tokens, kv_heads, head_dim)
        both[:, :, first_cell + position :] = torch.nan
        cache = self._cache(both, first_cell, position)
        return rope(_OURS, self._blank(tokens, heads, head_dim), cache, qkv, cos, sin)

    def flash_attention(
        self, tokens: int, position: int, first_cell: int, heads: int, kv_heads: int, head_dim: int
    ) -> Launch:
        q = self._random(tokens, heads, head_dim)
        both = self._cells(first_cell, position + tokens, kv_heads, head_dim)
        if self._is_extreme:
            q[-1] *= 60  # scores whose exp overflows, unless the maximum is taken off
            if position == 0:  # the first query sees one key. It must take that one, however low the score
                q[0] = -4000 * both[0, :, first_cell].repeat_interleave(heads // kv_heads, dim=0)
        cache = self._cache(both, first_cell, position)
        return flash_attention(_OURS, self._blank(tokens, heads * head_dim), self._up(q), cache, self._tiles)

    def paged_attention(
        self, sequences: int, longest: int, heads: int, kv_heads: int, head_dim: int, block_size: int
    ) -> Launch:
        lengths = [max(1, longest * (sequences - i) // sequences - 3 * i) for i in range(sequences)]
        starts = [0, *accumulate(cdiv(length, block_size) for length in lengths)]
        tables = torch.randperm(starts[-1] + 2, generator=self._generator)[: starts[-1]]
        both = torch.full((2, kv_heads, (starts[-1] + 2) * block_size, head_dim), torch.nan)
        for start, positions in zip(starts, map(torch.arange, lengths), strict=False):
            cells = tables[start + positions // block_size] * block_size + positions % block_size
            both[:, :, cells] = self._random(2, kv_heads, len(cells), head_dim)
        q = self._random(sequences, heads, head_dim) * (60 if self._is_extreme else 1)
        numbers = [[0], [0], [*range(sequences + 1)], lengths, starts[:-1], tables]
        paging = Paging(*(self._up(torch.as_tensor(each), torch.int32) for each in numbers))
        cache = PagedLayer(self._up(both[0]), self._up(both[1]), block_size, paging)
        out = self._blank(sequences, heads * head_dim)
        launch = paged_chunk_attention(_OURS, out, self._up(q), cache, sequences, self._tiles)
        n_keys = sum(lengths)
        return replace(
            launch, bytes=n_keys * launch.bytes_per_position, flops=n_keys * launch.flops_per_position
        )

    def merge_attention(self, heads: int, splits: int, empty_splits: int, head_dim: int) -> Launch:
        acc, total = self._random(heads, splits, head_dim), self._random(heads, splits).abs() + 1
        maximum = self._random(heads, splits)
        is_empty = (torch.arange(splits) >= splits - empty_splits).expand(heads, splits)
        if self._is_extreme:  # by turns, a head's maxima are all high, all low, far apart, and both of those
            middle, distance = torch.tensor([[150, 1], [-150, 1], [0, 300], [-30_000, 1000]]).T[:, :, None]
            turn = torch.arange(heads) % 4
            maximum = middle[turn] + distance[turn] * maximum
            is_empty = is_empty.gather(1, self._random(heads, splits).argsort())  # in any place
            acc[0], total[0] = 1e5 * acc[0], 1e5 * total[0]
        acc[is_empty], maximum[is_empty], total[is_empty] = 0, -torch.inf, 0
        partials = Partials(*(self._up(each, _FP32) for each in (acc, maximum, total)))
        return merge_attention(_OURS, self._blank(1, heads * head_dim), partials)

    def fused_swiglu(self, width: int, k: int, eps: float) -> Launch:
        x, norm = self._random(1, k) / 200, self._random(k)  # so small that eps matters
        weight = self._random(2 * width, k) * k**-0.5
        if self._is_extreme:  # gates from about -300 to 300, whose exp overflows
            weight[:width] = torch.linspace(-300, 300, width)[:, None] * 200 * x * norm / k
            x, weight[width:] = x * 1e8, weight[width:] / 100
        product = NormProduct(self._up(x, _FP32), self._up(norm), eps, self._up(weight), None)
        return fused_swiglu(_OURS, self._blank(1, width), product, self._tiles)

    def int8_matvec(self, n: int, k: int, band: int | None = None) -> Launch:
        x, matrix = self._factors(1, n, k)
        weight = quantize([matrix], (n, k), 8, self._device)
        if band:  # each device has its own height
            words, scales = (self._in_bands(each, n, band) for each in (weight.words, weight.scales))
            weight = weight._replace(words=words, scales=scales)
        return quantized_matvec(_OURS, self._blank(1, n, dtype=_FP32), self._up(x), weight, self._tiles)

    def swiglu(self, rows: int, width: int) -> Launch:
        gate = self._spread(rows, width)
        up = torch.where(gate > 0, self._spread(rows, width), self._random(rows, width))
        gate_up = self._up(torch.cat([gate, up], dim=1), _FP32)
        return swiglu(_OURS, self._blank(rows, width), gate_up, self._tiles)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        return self._up(values, self._dtype if values.is_floating_point() else values.dtype)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def _up(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._device.upload(values, dtype or self._dtype)

    def _blank(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._up(torch.full(shape, torch.nan), dtype)

    def _spread(self, *shape: int) -> torch.Tensor:
        """Extreme values have every size from 0.001 to a million, and some are zero."""
        values = self._random(*shape)
        if not self._is_extreme:
            return values
        exponents = torch.randint(-4, 7, shape, generator=self._generator)
        return torch.where(exponents < -3, 0, values * 10.0**exponents)

    def _factors(self, m: int, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        """x and a weight, whose product is near 1."""
        scale = 1e5 if self._is_extreme else 1
        return self._random(m, k) / scale, self._random(n, k) * (scale * k**-0.5)

    def _in_bands(self, banded: torch.Tensor, n: int, band: int) -> torch.Tensor:
        rows = pad(banded.cpu().mT.flatten(0, 1)[:n], (0, 0, 0, -n % band))
        return self._up(rows.unflatten(0, (-1, band)).mT.contiguous(), banded.dtype)

    def _cells(self, first_cell: int, n_filled: int, kv_heads: int, head_dim: int) -> torch.Tensor:
        """Keys and values. The number of free cells after them varies, so that it tells a kernel nothing."""
        return pad(
            self._random(2, kv_heads, n_filled, head_dim), (0, 0, first_cell, n_filled % 3), value=torch.nan
        )

    def _cache(self, both: torch.Tensor, first_cell: int, position: int) -> LayerCache:
        numbers = (self._up(torch.tensor([n]), torch.int32) for n in (first_cell, position))
        return LayerCache(self._up(both[0]), self._up(both[1]), *numbers)
