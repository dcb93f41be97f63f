"""What one of torch's operations would ask of a GPU. It is worked out once for each plan."""

from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from streamscope.profiles import amounts
from streamscope.profiles.kernel_names import family_of
from streamscope.tracing.records import OpInfo

# CUDA has several kernels for these, such as one for each gradient.
_N_KERNELS = {
    "convolution": 2,
    "convolution_backward": 3,
    "native_layer_norm_backward": 2,
    "_fused_rms_norm_backward": 2,
    "embedding_dense_backward": 2,
}


class Cost(NamedTuple):
    info: OpInfo  # it has no sizes, so the table of operations stays small when they change
    amounts: tuple[int, int]  # bytes and FLOP
    tf32_setting: str  # which of torch's decides, if it is a product of float32
    in_tf32: OpInfo

    def info_now(self) -> OpInfo:
        if self.tf32_setting and torch._C._get_fp32_precision_getter("cuda", self.tf32_setting) == "tf32":
            return self.in_tf32
        return self.info


def cost_of(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any) -> Cost:
    name = op._schema.name.removeprefix("aten::")
    if results is None:  # it works in place, as on a list of tensors
        results = [value for value, each in zip(args, op._schema.arguments, strict=False) if each.is_write]
    outs = {each.name for each in op._schema.arguments if each.is_out}
    read = _shapes([*args, *(value for key, value in kwargs.items() if key not in outs)])
    amount = amounts.amount_of(name, read, list(amounts.shapes_in(_shapes([results]))))
    n_kernels, setting = _N_KERNELS.get(name, 1), "conv" if "conv" in name else "matmul"
    if name.startswith(
        "cudnn::rnn"
    ):  # each time step of each layer has a product, and a kernel for the gates
        data, (sizes, _, n_layers, _, both_ways, batch_first) = args[-9][0], args[-6:]
        n_kernels, setting = 2 * (len(sizes) or data.shape[batch_first]) * n_layers * (1 + both_ways), "rnn"
    family = family_of(name) if amount.family == "small" else amount.family
    info = OpInfo("kernel", name, kernel=name, family=family, n_kernels=n_kernels)
    info = info._replace(dtype=amount.dtype, pattern=amount.pattern)
    may_round = (amount.dtype, amount.family) == ("float32", "product")
    return Cost(info, amount[:2], setting if may_round else "", info._replace(dtype="tf32"))


def _shapes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        dtype = (
            str(value.dtype).removeprefix("torch.").partition("_")[0]
        )  # each float8 is as fast as the others
        return amounts.Shape(tuple(value.shape), value.stride(), dtype, value.element_size())
    return list(map(_shapes, value)) if isinstance(value, list | tuple) else value
