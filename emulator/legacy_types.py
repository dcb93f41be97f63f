"""`torch.cuda.FloatTensor` and the like, from before `device=` and `dtype=`. Much public code has them."""

from typing import Any

import torch

from streamscope.emulator.copies import called
from streamscope.emulator.memory import CUDA, is_on_device

_plain_set_default = torch.set_default_tensor_type


class TensorType(type):
    is_cuda, is_sparse, layout = True, False, torch.strided
    of_host: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """Numbers or a `Size` give the shape, and anything else gives the values."""
        if all(isinstance(each, int | torch.Size) for each in args):
            return torch.empty(*args or [0], dtype=cls.dtype, device=CUDA)
        with called(f"torch.cuda.{cls.__name__}"):
            return args[0].detach() if isinstance(args[0], cls) else cls.of_host(*args).cuda()

    def __instancecheck__(cls, value: Any) -> bool:
        return is_on_device(value) and value.dtype == cls.dtype


def _like(host: Any) -> TensorType:
    return TensorType(host.__name__, (), {"__module__": "torch.cuda", "of_host": host, "dtype": host.dtype})


TYPES = {name: _like(getattr(torch, name)) for name in torch.cuda.__all__ if name.endswith("Tensor")}


def named(kind: Any) -> TensorType | None:
    """One of these, if that is what the type or the string means."""
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        return TYPES.get(kind.removeprefix("torch.cuda."))
    return kind if isinstance(kind, TensorType) else None


def set_default_tensor_type(kind: Any, /) -> None:
    ours = named(kind)
    _plain_set_default(ours.of_host if ours else kind)
    torch.set_default_device(CUDA if ours else None)
