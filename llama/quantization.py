"""Quantizes a matrix as it is loaded. The values are exactly those of llama.cpp's Q8_0 and Q4_0.

`kernels/quantized_weights.py` describes the layout.
"""

import ctypes
from collections.abc import Iterable, Iterator

import torch
from torch.nn.functional import pad

from streamscope.kernels import quantized_weights
from streamscope.kernels.quantized_weights import Quantized
from streamscope.kernels.tiles import cdiv, tiles_for
from streamscope.llama.errors import CheckpointError
from streamscope.runtime.device import Device

GROUP: int = quantized_weights.GROUP.value
_WEIGHTS_AT_ONCE = 1 << 18  # so that each pass finds them in the cache


def _q8_0(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The largest magnitude becomes 127."""
    scales = groups.abs().amax(-1, keepdim=True) / 127
    scaled = groups * _inverse(scales)
    # A half goes away from zero. Adding 0.5 itself would also round up the number just below a half.
    return scaled.add_(torch.copysign(torch.tensor(0.49999997), scaled)).to(torch.int8), scales


def _q4_0(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Four bits hold -8 but not 8. So the weight with the largest magnitude becomes -8, whatever its sign."""
    highest, lowest = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    largest = torch.where(highest >= -lowest, highest, lowest)
    is_tie = (highest == -lowest).squeeze(-1)  # then the first counts, which takes much longer to find
    largest[is_tie] = (tied := groups[is_tie]).gather(-1, tied.abs().argmax(-1, keepdim=True))
    scales = largest / -8
    return (groups * _inverse(scales)).add_(8.5).to(torch.int8).clamp_(max=15).sub_(8), scales


def _inverse(scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales == 0, 0.0, scales.reciprocal())


def _pack(integers: torch.Tensor, bits: int) -> torch.Tensor:
    words = integers.view(torch.uint8).add_(1 << bits - 1).view(torch.int32)
    return words if bits == 8 else words[..., ::2] | words[..., 1::2] << 4


def quantize(parts: Iterable[torch.Tensor], shape: tuple[int, int], bits: int, device: Device) -> Quantized:
    """The matrix of this shape that the parts make, one below the other."""
    band = tiles_for(device.architecture, torch.float16).quantized_matvec[0]
    n_bands, n_groups = cdiv(shape[0], band), cdiv(shape[1], GROUP)
    words = device.empty((n_bands, n_groups * bits, band), torch.int32)
    scales = device.empty((n_bands, n_groups, band), torch.float16)
    first = 0
    for rows in _whole_bands(parts, band):
        if missing := n_groups * GROUP - shape[1]:
            rows = pad(rows, (0, missing))
        groups = rows.float().reshape(-1, band, n_groups, GROUP)
        integers, new_scales = (_q8_0 if bits == 8 else _q4_0)(groups)
        if new_scales.half().isinf().any():
            raise CheckpointError(
                f"a weight of {float(groups.abs().max()):g} is too large for {bits} bits, whose scales are "
                "float16. Leave out --weights."
            )
        for tensor, values in [(words, _pack(integers, bits)), (scales, new_scales)]:
            device.fill(tensor[first : first + len(groups)], values.flatten(2).transpose(1, 2))
        first += len(groups)
    # The steps above leave holes in the heap, which glibc would keep: up to 180 MB for a small model.
    ctypes.CDLL(None).malloc_trim(0)
    return Quantized(words, scales, shape, bits)


def _whole_bands(parts: Iterable[torch.Tensor], band: int) -> Iterator[torch.Tensor]:
    """A few bands at a time. One may begin in one part and end in the next."""
    left = torch.empty(0)
    for part in (each for each in parts if not each.is_meta):  # those have only a shape
        for rows in part.split(band * cdiv(_WEIGHTS_AT_ONCE, band * part.shape[1])):
            rows = torch.cat([left, rows]) if len(left) else rows
            whole, left = rows.tensor_split([len(rows) - len(rows) % band])
            if len(whole):
                yield whole
    if len(left):
        yield pad(left, (0, 0, 0, band - len(left)))


def quantized_bytes(shape: tuple[int, ...], bits: int) -> int:
    """Without the few rows that fill up the last band."""
    return shape[0] * cdiv(shape[1], GROUP) * (GROUP * bits // 8 + torch.float16.itemsize)


def restore(matrix: Quantized) -> torch.Tensor:
    """The weights that the kernels compute with, in fp32. For comparing with other engines."""
    words, scales = (each.cpu().transpose(1, 2).flatten(0, 1) for each in (matrix.words, matrix.scales))
    bits = matrix.bits
    places = torch.tensor([0, 8, 16, 24, 4, 12, 20, 28][: 32 // bits], dtype=torch.int32)
    stored = words[..., None] >> places & (1 << bits) - 1
    weights = (stored - (1 << bits - 1)).reshape(*scales.shape, GROUP) * scales.float()[..., None]
    return weights.flatten(1)[: matrix.shape[0], : matrix.shape[1]]
