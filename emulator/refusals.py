"""Errors that a launch on a GPU raises at once, and that the CPU would raise late or never."""

from collections.abc import Sequence

import torch
from torch._ops import OpOverload

from streamscope.emulator.regions import region_of

_address = torch._C.TensorBase.data_ptr
# cuBLAS has no products of integers.
_PRODUCTS = {
    f"aten::{name}": kernel
    for names, kernel in {
        "mm addmm addmm_": "addmm_cuda",
        "bmm baddbmm baddbmm_": "baddbmm_cuda",
        "mv addmv addmv_": "addmv_impl_cuda",
        "dot": "dot",
    }.items()
    for name in names.split()
}
_INTEGERS = {
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.short: "Short",
    torch.int: "Int",
    torch.long: "Long",
}


def check_types(name: str, tensors: Sequence[torch.Tensor]) -> None:
    if name in _PRODUCTS and (kind := _INTEGERS.get(tensors[0].dtype)):
        raise NotImplementedError(f"\"{_PRODUCTS[name]}\" not implemented for '{kind}'")


def check_overlap(op: OpOverload, tensors: Sequence[torch.Tensor], is_written: Sequence[bool]) -> None:
    """An elementwise operation may write its own input, but not a shifted view of it."""
    if len(tensors) < 2 or not (op is torch.ops.aten.copy_.default or torch.Tag.pointwise in op.tags):
        return
    output = tensors[is_written.index(True)]
    begin, end = _address(output), _address(output) + output.nbytes
    for other in tensors:
        first, last = _address(other), _address(other) + other.nbytes
        if (
            max(begin, first) < min(end, last)
            and (first, last, other.stride()) != (begin, end, output.stride())
            and all(region_of(each).run_length == each.nbytes for each in (output, other))
        ):
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to tensor refer to "
                "a single memory location. Please clone() the tensor before performing the operation."
            )
