"""Dropout, RMS norm and attention are one kernel each on CUDA, where the CPU's torch would launch several."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import _fused_rms_norm_backward
from torch.autograd.function import once_differentiable
from torch.backends import cuda

from streamscope.emulator.memory import is_on_device
from streamscope.emulator.recurrent import gradients_of

aten = torch.ops.aten
_SETTINGS = "float dropout, bool is_causal, float? scale"
_aten, _library = torch.library.Library("aten", "IMPL"), torch.library.Library("fused", "FRAGMENT")
_library.define(
    "dropout(Tensor values, float p, bool? train, *, Generator? generator=None) -> (Tensor, Tensor)"
)
_library.define(f"attention(Tensor[] tensors, {_SETTINGS}, *, Generator? generator=None) -> (Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor gradient, Tensor[] tensors, Tensor seed, {_SETTINGS}) -> Tensor[]"
)


def install() -> None:
    _aten.impl("dropout", _choose_dropout, "AutogradCPU")
    _aten.impl("scaled_dot_product_attention", _choose_attention, "AutogradCPU")
    _aten.impl("_fused_rms_norm", partial(_in_parts, aten._fused_rms_norm), "CPU")
    _aten.impl("_fused_rms_norm_backward", _fused_rms_norm_backward, "CPU")


def _in_parts(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator.default._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _choose_dropout(values: Tensor, p: float, train: bool) -> Any:
    with torch._C.DisableTorchFunction():
        if train and 0 < p < 1 and is_on_device(values):
            return torch.native_dropout(values, p, train)[0]
        return _in_parts(aten.dropout, values, p, train)


def _choose_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any = None,
    dropout: float = 0,
    is_causal: bool = False,
    **more: Any,
) -> Any:
    """The CPU has a fused kernel too, but not for dropout, a mask that learns, or values of another width."""
    with torch._C.DisableTorchFunction():
        if not (
            (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled())
            and all(
                is_on_device(x) and x.dim() == 4 and x.dtype == q.dtype != torch.double for x in (q, k, v)
            )
            and (0 < dropout < 1 or getattr(mask, "requires_grad", False) or q.shape[3] != v.shape[3])
            # torch's own code broadcasts, or refuses, other shapes.
            and (q.shape[0], q.shape[3], k.shape[:3]) == (k.shape[0], k.shape[3], v.shape[:3])
            and (q.shape[1] == k.shape[1] or more.get("enable_gqa"))
            and not (torch._C._are_functorch_transforms_active() or (is_causal and mask is not None))
        ):
            return _in_parts(aten.scaled_dot_product_attention, q, k, v, mask, dropout, is_causal, **more)
        if mask is not None:
            mask.expand(*q.shape[:3], k.shape[2])  # which raises if it does not fit
            mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        settings = float(dropout), is_causal, more.get("scale")
        tensors = [q, k, v] if mask is None else [q, k, v, mask]
        return _Attention.apply(settings, *tensors)  # type: ignore[no-untyped-call]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, *tensors: Tensor) -> Any:
        output, seed = torch.ops.fused.attention(tensors, *settings)
        ctx.settings = settings
        ctx.save_for_backward(seed, *tensors)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        seed, *tensors = ctx.saved_tensors
        return None, *torch.ops.fused.attention_backward(gradient, tensors, seed, *ctx.settings)


# The rest runs on the worker.


def _dropout(values: Tensor, p: float, train: bool | None, generator: Any = None) -> tuple[Tensor, Tensor]:
    share_kept = 1.0 if train is False else 1 - p
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(share_kept, generator=generator)
    return values * mask * (share_kept and 1 / share_kept), mask


def _attend(tensors: list[Tensor], seed: Tensor, dropout: float, is_causal: bool, scale: Any) -> list[Tensor]:
    q, k, v, *mask = (each.float() for each in tensors)
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    in_steps = aten._scaled_dot_product_attention_math  # its second result is the weights
    weights = in_steps(q, k, v[..., :1], *mask, is_causal=is_causal, scale=scale)[1]
    weights = _dropout(weights, dropout, True, torch.Generator().manual_seed(int(seed)))[0]
    return [(weights @ v).to(tensors[0].dtype)]


def _attention_shapes(tensors: list[Tensor], *settings: Any, generator: Any = None) -> tuple[Tensor, Tensor]:
    """As on CUDA, the heads of one token lie together."""
    q, (n_sequences, n_heads, n_tokens, _) = tensors[0], tensors[0].shape
    output = q.new_empty(n_sequences, n_tokens, n_heads, tensors[2].shape[3]).transpose(1, 2)
    return output, q.new_empty((), dtype=torch.long)


def _attention(tensors: list[Tensor], *settings: Any, generator: Any = None) -> tuple[Tensor, Tensor]:
    output, seed = _attention_shapes(tensors)
    return output.copy_(_attend(tensors, seed.random_(generator=generator), *settings)[0]), seed


_library.impl("dropout", _dropout, "CPU")
_library.impl("dropout", _dropout, "Meta")
_library.impl("attention", _attention, "CPU")
_library.impl("attention", _attention_shapes, "Meta")
_library.impl("attention_backward", lambda first, *rest: gradients_of(_attend, [first], *rest), "CPU")
_library.impl("attention_backward", lambda _, tensors, *rest: list(map(torch.empty_like, tensors)), "Meta")
