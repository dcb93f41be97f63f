"""`torch.autocast("cuda")`: which operations run in 16 bits, and which in 32.

torch has these rules in C++, where they skip our tensors, since those are the CPU's to it. So we put the same
rules in their place. Whether autocast is on, and with which dtype, is still torch's own business.
"""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from streamscope.emulator.import_hooks import before
from streamscope.emulator.memory import UNDECIDED, is_on_device, mark_of
from streamscope.emulator.shapes import mapped

# Products and convolutions are much faster in 16 bits, and lose little.
_IN_16_BITS = """mm bmm addmm addbmm baddbmm mv addmv addr matmul linear einsum linalg_vecdot linalg_multi_dot
    chain_matmul convolution _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d cudnn_convolution cudnn_convolution_transpose prelu scaled_dot_product_attention
    _scaled_dot_product_flash_attention lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell
    _thnn_fused_gru_cell"""
# These add up many numbers. They read 16 bits and give 32, unless the script asks for a dtype.
_GIVE_32_BITS = "sum prod cumsum cumprod softmax log_softmax norm linalg_vector_norm linalg_matrix_norm"
# These need arguments of one dtype, and get the widest.
_IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put scatter_add tensordot"
# All others that have a rule need float32's range: losses, normalization, exp, log, pow and so on.

_UNSAFE = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Leave out the "
    "sigmoid, and use binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss."
)
_OFF = torch._C.DispatchKeySet(DispatchKey.AutocastCUDA)
_library = torch.library.Library("aten", "IMPL")
_cast_weights: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}


def install() -> None:
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if "::" not in name and name != "_cudnn_rnn":
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
                _library.impl(op, partial(_apply, RULES.get(name, _in_32_bits), op), "AutocastCUDA")
    before(torch, "clear_autocast_cache", _cast_weights.clear)


def enter_thread() -> None:
    """A real CUDA tensor carries this key. It has no effect while autocast is off."""
    torch._C._dispatch_tls_set_dispatch_key_included(DispatchKey.AutocastCUDA, True)


def _apply(rule: Callable[..., Any], op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_OFF), torch._C.DisableTorchFunction():
        return rule(op, args, kwargs)


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype != torch.double
        and (is_on_device(value) or mark_of(value) is UNDECIDED)
    )


def cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == dtype or not _is_eligible(tensor):
        return tensor
    is_weight = tensor.dtype == torch.float and tensor.requires_grad and tensor.is_leaf
    keeps = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
    if not (is_weight and keeps and dtype == torch.get_autocast_dtype("cuda")) or tensor._is_view():
        return tensor.to(dtype)
    # A weight is cast once in each `with` block, however often it is used.
    if id(tensor) not in _cast_weights or _cast_weights[id(tensor)][0]() is not tensor:
        with torch.enable_grad():
            _cast_weights[id(tensor)] = weakref.ref(tensor), tensor.to(dtype)
    return _cast_weights[id(tensor)][1]


def _in(dtype: torch.dtype, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    to_dtype = partial(cast, dtype)
    return op(
        *(mapped(each, to_dtype) for each in args),
        **{name: mapped(each, to_dtype) for name, each in kwargs.items()},
    )


def _in_16_bits(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return _in(torch.get_autocast_dtype("cuda"), op, args, kwargs)


_in_32_bits = partial(_in, torch.float)


def _in_widest(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    has_32_bits = any(_is_eligible(each) and each.dtype == torch.float for each in args)
    return (_in_32_bits if has_32_bits else _in_16_bits)(op, args, kwargs)


def _giving_32_bits(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    if not _is_eligible(args[0]) or named.get("dtype"):
        return op(*args, **kwargs)
    if op._schema.name == "aten::norm":  # it has no dtype
        return _in_32_bits(op, args, kwargs)
    return op(*args, **kwargs, dtype=torch.float)


def _refused(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if is_on_device(args[0]):
        raise RuntimeError(_UNSAFE)
    return op(*args, **kwargs)


RULES = {
    **dict.fromkeys(_IN_16_BITS.split(), _in_16_bits),
    **dict.fromkeys(_GIVE_32_BITS.split(), _giving_32_bits),
    **dict.fromkeys(_IN_WIDEST.split(), _in_widest),
    "binary_cross_entropy": _refused,
}
