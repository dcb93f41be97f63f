"""A pinned tensor's `numpy()`. Making the array reads nothing, so it is each use of it that is checked."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from streamscope.runtime.torch_cuda.gpu import gpu
from streamscope.runtime.torch_cuda.memory import Unobserved
from streamscope.runtime.torch_cuda.races import Access, Mode
from streamscope.runtime.torch_cuda.regions import view_of
from streamscope.runtime.torch_cuda.shapes import mapped

_plain_from_numpy = torch.from_numpy


class PinnedArray(np.ndarray[Any, Any]):
    storage: torch.UntypedStorage | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.storage = getattr(source, "storage", None)

    def _offset(self) -> int | None:
        """Of its first element in the pinned memory, in bytes. None if it is a copy."""
        if self.storage is None or not self.size:
            return None
        offset = self.ctypes.data - self.storage.data_ptr()
        return offset if 0 <= offset < self.storage.nbytes() else None

    def used(self, mode: Mode = "reads") -> np.ndarray[Any, Any]:
        """Tells the race checker, and gives the plain array."""
        if (offset := self._offset()) is not None:
            steps = zip(self.strides, self.shape, strict=True)
            lowest = offset + sum(min(0, step * (n - 1)) for step, n in steps)
            strides = tuple(abs(step) // self.itemsize for step in self.strides)
            history = vars(self.storage)["streamscope"].history
            gpu.used_by_host(
                "NumPy", [Access(history, mode, view_of(lowest, self.shape, strides, self.itemsize))]
            )
        return self.view(np.ndarray)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if out := options.get("out"):
            options["out"] = mapped(out, lambda array: array.used("writes"), PinnedArray)
        result = getattr(ufunc, method)(
            *(mapped(each, PinnedArray.used, PinnedArray) for each in inputs), **options
        )
        return out[0] if out and len(out) == 1 else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in (np.shape, np.ndim, np.size, np.reshape, np.transpose, np.zeros_like, np.empty_like):
            return super().__array_function__(function, types, args, options)
        if function is np.copyto and isinstance(args[0], PinnedArray):
            args = (args[0].used("writes"), *args[1:])
        return function(*(mapped(each, PinnedArray.used, PinnedArray) for each in args), **options)

    def _part(self, index: Any) -> "PinnedArray":
        """What an index names; or all, if that is no view."""
        items = index if isinstance(index, tuple) else (index,)
        if not all(
            item is None or item is ... or isinstance(item, int | np.integer | slice) for item in items
        ):
            return self
        part = super().__getitem__(items if any(item is ... for item in items) else (*items, ...))
        return cast(PinnedArray, part)

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if not (
            isinstance(result, np.ndarray)
            and np.may_share_memory(result.view(np.ndarray), self.view(np.ndarray))
        ):
            self._part(index).used()
        return result

    def __setitem__(self, index: Any, values: Any) -> None:
        self._part(index).used("writes")
        self.view(np.ndarray)[index] = mapped(values, PinnedArray.used, PinnedArray)


def from_numpy(array: Any) -> torch.Tensor:
    """A tensor over pinned memory is pinned, however it was made."""
    tensor = _plain_from_numpy(array)
    if (
        isinstance(array, PinnedArray)
        and array.storage is not None
        and (offset := array._offset()) is not None
    ):
        with Unobserved():
            tensor.set_(array.storage, offset // array.itemsize, tensor.shape, tensor.stride())
    return tensor


def before_np_array(source: Any = None, *_: Any, copy: Any = True, **options: Any) -> None:
    """`np.array` copies without telling the array."""
    if copy and isinstance(source, torch.Tensor) and source.is_pinned():
        source = source.numpy()
    if copy and isinstance(source, PinnedArray):
        source.used()


def _checked(name: str, mode: Mode) -> Callable[..., Any]:
    return lambda array, *args, **options: getattr(array.used(mode), name)(*args, **options)


_READERS = "__repr__ __str__ __float__ __int__ __bool__ argmax argmin astype copy item tobytes tolist"
for _name in _READERS.split():
    setattr(PinnedArray, _name, _checked(_name, "reads"))
for _name in ("fill", "sort"):
    setattr(PinnedArray, _name, _checked(_name, "writes"))
