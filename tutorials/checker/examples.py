"""Launches of our own kernels on made-up data, of any size. The checker gives a learner's the same data."""

import torch

from streamscope.kernels.add import add
from streamscope.kernels.decode_attention import Partials, merge_attention
from streamscope.kernels.flash_attention import flash_attention
from streamscope.kernels.fused import NormProduct, fused_swiglu
from streamscope.kernels.kv_cache import LayerCache
from streamscope.kernels.matmul import matmul
from streamscope.kernels.matvec import matvec
from streamscope.kernels.quantized_matvec import quantized_matvec
from streamscope.kernels.rmsnorm import rmsnorm
from streamscope.kernels.rope import rope
from streamscope.kernels.swiglu import swiglu
from streamscope.kernels.tiles import tiles_for
from streamscope.llama.quantization import quantize
from streamscope.runtime.device import Device
from streamscope.runtime.launch import Label, Launch

_OURS = Label("ours")
_EPS = 1e-5
_FIRST_CELL = 3
_FP32 = torch.float32


class Examples:
    """Each tensor has the dtype that it has in a model of `dtype`. What must not be read holds NaN."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype, self._tiles = device, dtype, tiles_for(device.architecture, dtype)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, rows: int, width: int) -> Launch:
        x, delta = (self._up(self._random(rows, width), _FP32) for _ in range(2))
        return add(_OURS, x, delta, self._tiles)

    def rmsnorm(self, rows: int, width: int) -> Launch:
        x = self._random(rows, width) * torch.logspace(-2.5, 2.5, rows)[:, None]  # eps matters in the first
        weight = self._up(self._random(width))
        return rmsnorm(_OURS, self._blank(rows, width), self._up(x, _FP32), weight, _EPS)

    def matvec(self, n: int, k: int) -> Launch:
        x = self._up(self._random(1, k))
        return matvec(_OURS, self._blank(1, n, dtype=_FP32), x, self._weight(n, k), self._tiles)

    def matmul(self, m: int, n: int, k: int) -> Launch:
        x = self._up(self._random(m, k))
        return matmul(_OURS, self._blank(m, n, dtype=_FP32), x, self._weight(n, k), self._tiles)

    def rope(self, tokens: int, position: int, heads: int, kv_heads: int, head_dim: int) -> Launch:
        qkv = self._up(self._random(tokens, (heads + 2 * kv_heads) * head_dim), _FP32)
        angles = self._random(position + tokens, head_dim // 2)
        cos, sin = self._up(angles.cos(), _FP32), self._up(angles.sin(), _FP32)
        cache = self._cache(kv_heads, head_dim, position, n_filled=position, n_free=tokens + 2)
        return rope(_OURS, self._blank(tokens, heads, head_dim), cache, qkv, cos, sin)

    def flash_attention(self, tokens: int, position: int, heads: int, kv_heads: int, head_dim: int) -> Launch:
        q = self._random(tokens, heads, head_dim)
        q[-1] *= 60  # scores whose exp overflows, unless the maximum is taken off
        cache = self._cache(kv_heads, head_dim, position, n_filled=position + tokens, n_free=2)
        return flash_attention(_OURS, self._blank(tokens, heads * head_dim), self._up(q), cache, self._tiles)

    def merge_attention(self, heads: int, splits: int, empty_splits: int, head_dim: int) -> Launch:
        acc, total = self._random(heads, splits, head_dim), self._random(heads, splits).abs() + 1
        maximum = self._random(heads, splits) + torch.linspace(-150, 150, heads)[:, None]
        empty = slice(splits - empty_splits, splits)
        acc[:, empty], maximum[:, empty], total[:, empty] = 0, -torch.inf, 0
        partials = Partials(*(self._up(each, _FP32) for each in (acc, maximum, total)))
        return merge_attention(_OURS, self._blank(1, heads * head_dim), partials)

    def fused_swiglu(self, width: int, k: int) -> Launch:
        x, norm = self._up(self._random(1, k) / 200, _FP32), self._up(self._random(k))
        out, weight = self._blank(1, width), self._weight(2 * width, k)
        return fused_swiglu(_OURS, out, NormProduct(x, norm, _EPS, weight, None), self._tiles)

    def int8_matvec(self, n: int, k: int) -> Launch:
        weight = quantize([self._random(n, k) * k**-0.5], (n, k), 8, self._device)
        x = self._up(self._random(1, k))
        return quantized_matvec(_OURS, self._blank(1, n, dtype=_FP32), x, weight, self._tiles)

    def swiglu(self, rows: int, width: int) -> Launch:
        gate_up = self._up(self._random(rows, 2 * width), _FP32)
        return swiglu(_OURS, self._blank(rows, width), gate_up, self._tiles)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        return self._up(values, self._dtype if values.is_floating_point() else values.dtype)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator)

    def _up(self, values: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._device.upload(values, dtype or self._dtype)

    def _blank(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._up(torch.full(shape, torch.nan), dtype)

    def _weight(self, n: int, k: int) -> torch.Tensor:
        return self._up(self._random(n, k) * k**-0.5)

    def _cache(self, kv_heads: int, head_dim: int, position: int, n_filled: int, n_free: int) -> LayerCache:
        both = torch.full((2, kv_heads, _FIRST_CELL + n_filled + n_free, head_dim), torch.nan)
        both[:, :, _FIRST_CELL : _FIRST_CELL + n_filled] = self._random(2, kv_heads, n_filled, head_dim)
        first_cell, first = (self._up(torch.tensor([n]), torch.int32) for n in (_FIRST_CELL, position))
        return LayerCache(self._up(both[0]), self._up(both[1]), first_cell, first)
