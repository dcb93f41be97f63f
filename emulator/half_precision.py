"""16-bit operations that a GPU is good at, and that a CPU lacks or runs a hundred times slower.

We compute them in float32 and round the result. That is also what tensor cores do.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

_16_BITS = torch.half, torch.bfloat16
_PRODUCT = re.compile(r"aten::(add|b|baddb|addb)?mm")
_OTHERS = re.compile(
    r"aten::(convolution|avg_pool3d|_upsample_\w+_aa|multi_margin_loss)(_backward)?|cudnn::.*"
)


@cache
def _may_be_widened(op: OpOverload) -> bool:
    name = op._schema.name
    return not op._schema.is_mutable and bool(_PRODUCT.fullmatch(name) or _OTHERS.fullmatch(name))


def widened(op: OpOverload, tensors: Sequence[torch.Tensor]) -> Callable[..., Any] | None:
    """What to call in place of the operation, if anything."""
    if not _may_be_widened(op):
        return None
    dtypes = {each.dtype for each in tensors if each.is_floating_point()}
    if op._overloadname == "dtype":  # as in `torch.mm(a, b, out_dtype=torch.float32)`
        return lambda *args, **kwargs: _in_float32(args[-1], op.overloadpacket.default, *args[:-1], **kwargs)
    # A single row is bound by reading the weights, and widening those would take longer.
    is_one_row = op._schema.name in ("aten::mm", "aten::addmm") and tensors[-2].shape[:1] == (1,)
    if len(dtypes) != 1 or (dtype := dtypes.pop()) not in _16_BITS or is_one_row:
        return None  # for mixed dtypes, torch's own error is right
    return partial(_in_float32, dtype, op)


def _in_float32(dtype: torch.dtype, op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    def converted(to: torch.dtype, tensors: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.to(to) if x.is_floating_point() else x, tensors)

    return converted(dtype, op(*converted(torch.float, args), **kwargs))
