"""A pinned tensor's `numpy()`. Making the array reads nothing, so it is each use of it that is checked.

NumPy tells an array of most uses, but not of all: `other[:] = array` is one. So the array lies over a window
(see `pages.py`), which shows whether something else has touched it.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, TypeAlias

import numpy as np
import torch

from streamscope.emulator.gpu import gpu
from streamscope.emulator.memory import PinnedMemory, Unobserved, is_pinned
from streamscope.emulator.races import Access, Mode
from streamscope.emulator.regions import Region, Scattered, view_of

Array: TypeAlias = np.ndarray

_plain_from_numpy = torch.from_numpy
# These make arrays from other things, and never tell them.
CONVERTERS = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")
_WRITE_THEIR_FIRST = set("copyto fill fill_diagonal place put put_along_axis putmask".split())  # noqa: SIM905
_WRITING_METHODS = ("partition", "setfield", "sort")
_WRITE_IF = {"byteswap": ("inplace", True), "nan_to_num": ("copy", False)}  # their second argument
_NAMES_OF_FIRST = ("a", "arr", "dst", "x")
_NEED_ONLY_SHAPE = set(
    """shape ndim size empty_like zeros_like ones_like full_like may_share_memory shares_memory result_type
    can_cast iscomplexobj isrealobj common_type""".split()  # noqa: SIM905
)


class PinnedArray(Array):
    storage: Any = None
    unless_seen: Any = None  # see `for_one_call`

    def __array_finalize__(self, source: Any) -> None:
        self.storage = getattr(source, "storage", None)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _call(getattr(ufunc, method), inputs, options, writes_first=method == "at")

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function.__name__ in _NEED_ONLY_SHAPE:
            return super().__array_function__(function, types, args, options)
        plain = getattr(function, "_implementation", function)
        return _call(plain, args, options, writes_first=_writes_first(function.__name__, args, options))

    def __getitem__(self, index: Any) -> Any:
        return _call(Array.__getitem__, (self, index), {}, index=index)

    def __setitem__(self, index: Any, values: Any) -> None:
        _call(Array.__setitem__, (self, index, values), {}, writes_first=True, index=index)


def _method(name: str) -> Callable[..., Any]:
    def method(*args: Any, **options: Any) -> Any:
        writes = name in _WRITING_METHODS or _writes_first(name, args, options)
        return _call(getattr(Array, name), args, options, writes_first=writes)

    return method


def _writes_first(name: str, args: Any, options: dict[str, Any]) -> bool:
    if name in _WRITE_IF:
        keyword, value = _WRITE_IF[name]
        return bool(options.get(keyword, [*args[1:], not value][0])) == value
    return name in _WRITE_THEIR_FIRST or bool(options.get("overwrite_input"))


_SPECIAL = "repr str format float int bool complex index contains copy deepcopy reduce reduce_ex"
for _name in [*dir(Array), *(f"__{each}__" for each in _SPECIAL.split())]:
    _is_method = callable(getattr(Array, _name)) and (_name[0] != "_" or _name.strip("_") in _SPECIAL.split())
    if _is_method and _name not in ("view", "setflags", "resize"):
        setattr(PinnedArray, _name, _method(_name))


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _memory_of(storage: Any) -> PinnedMemory:
    memory: PinnedMemory = vars(storage)["streamscope"]
    return memory


def _offset(array: Array, storage: Any, start: int) -> int | None:
    """In bytes, if the array lies in the storage, which begins at that address."""
    offset = _address(array) - start
    return offset if array.size and 0 <= offset < storage.nbytes() else None


def _over(storage: Any, start: int, offset: int, like: Array, kind: type[Array]) -> Any:
    buffer: Any = (ctypes.c_char * storage.nbytes()).from_address(start)
    buffer.storage = storage  # which keeps the memory alive
    array = Array.__new__(kind, like.shape, like.dtype, buffer, offset, like.strides)
    array.flags.writeable = like.flags.writeable
    return array


def exposed(array: Any, storage: Any) -> Any:
    """The script's array for a plain one in this pinned storage. Anything else stays as it is."""
    memory = _memory_of(storage)
    if type(array) is not Array or (offset := _offset(array, storage, memory.address)) is None:
        return array
    result = _over(storage, memory.exposed_address(), offset, array, PinnedArray)
    result.storage = storage
    return result


def _place(array: PinnedArray) -> int | None:
    """Its offset in the pinned memory. A copy of it has none."""
    if array.storage is None:
        return None
    return _offset(array, array.storage, _memory_of(array.storage).exposed_address())


def _is_nested(value: Any) -> bool:
    return type(value) in (list, tuple) and not {int, float, str, bool}.issuperset(map(type, value))


def _replaced(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    return type(value)(_replaced(each, kind, function) for each in value) if _is_nested(value) else value


def _leaves(value: Any) -> Iterator[Any]:
    if _is_nested(value):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _call(
    function: Any, args: Any, options: dict[str, Any], *, writes_first: bool = False, index: Any = ...
) -> Any:
    """Calls it with plain arrays. What it returns then shows whether it read them, or only made a view."""
    given: list[tuple[PinnedArray, Array, int]] = []

    def plain(array: PinnedArray) -> Array:
        if (offset := _place(array)) is None:
            return array.view(Array)
        if array.unless_seen:
            array.unless_seen.detach()
        given.append(
            (array, _over(array.storage, _memory_of(array.storage).address, offset, array, Array), offset)
        )
        return given[-1][1]

    args, options = (
        _replaced(args, PinnedArray, plain),
        {name: _replaced(value, PinnedArray, plain) for name, value in options.items()},
    )
    result = function(*args, **options)
    written = [
        *_leaves(options.get("out")),
        *((args[:1] or map(options.get, _NAMES_OF_FIRST)) if writes_first else ()),
        *(each for each in args[1:] if each is result),
    ]
    views = [
        each for each in _leaves(result) if type(each) is Array and not any(each is out for out in written)
    ]
    for array, stand_in, offset in given:
        is_written = any(each is stand_in for each in written)
        is_viewed = any(np.may_share_memory(each, stand_in) for each in views)
        if is_written or not is_viewed:
            part = _region(stand_in, offset, index if args and stand_in is args[0] else ...)
            _note_use(array.storage, "writes" if is_written else "reads", part)
    for array, stand_in, _ in given:
        result = (
            array if result is stand_in else _replaced(result, Array, partial(exposed, storage=array.storage))
        )
    return result


def _region(array: Array, offset: int, index: Any) -> Region:
    """The bytes of `array[index]`."""
    items = index if isinstance(index, tuple) else (index,)
    if all(each is None or each is ... or isinstance(each, slice | int | np.integer) for each in items):
        part = array[items if any(each is ... for each in items) else (*items, ...)]
        first = offset + _address(part) - _address(array)
        lowest = first + sum(min(0, step * (n - 1)) for step, n in zip(part.strides, part.shape, strict=True))
        return view_of(lowest, (*part.shape, part.itemsize), (*map(abs, part.strides), 1), 1)
    axes: tuple[Array, ...] = np.indices(array.shape, sparse=True)
    steps = zip(axes, array.strides, strict=True)
    starts = np.ravel(offset + sum(np.broadcast_to(axis * step, array.shape)[index] for axis, step in steps))
    runs = starts, starts + array.itemsize
    return Scattered(_region(array, offset, ...).bounds, len(starts), lambda: runs)


def _note_use(storage: Any, mode: Mode, region: Region) -> None:
    gpu.used_by_host("NumPy", [Access(_memory_of(storage).history, mode, region)])


def converter(plain: Callable[..., Any]) -> Callable[..., Any]:
    """In place of `np.array` and its like."""

    @wraps(plain)
    def convert(*args: Any, **options: Any) -> Any:
        if not PinnedMemory.n_alive or not any(
            isinstance(each, PinnedArray) or is_pinned(each) for each in _leaves(args[:1])
        ):
            return plain(*args, **options)
        source = _replaced(args[0], torch.Tensor, lambda each: each.numpy() if is_pinned(each) else each)
        return _call(plain, (source, *args[1:]), options)

    return convert


def for_one_call(array: Any) -> Any:
    """NumPy has asked a tensor for its array. If that is gone before the call returns, it was read."""
    if isinstance(array, PinnedArray) and (offset := _place(array)) is not None:
        storage, spot, region = (
            array.storage,
            gpu.recorder.lines.spot(),
            _region(array.view(Array), offset, ...),
        )

        gpu.look_at_windows()

        def when_gone() -> None:
            if spot and gpu.recorder.lines.spot() == spot:
                _note_use(storage, "reads", region)
                _memory_of(storage).forget_touches()

        array.unless_seen = array.unless_seen or weakref.finalize(array.base, when_gone)
    return array


def from_numpy(array: Any) -> torch.Tensor:
    """A tensor over pinned memory is pinned, however it was made."""
    tensor = _plain_from_numpy(array)
    if isinstance(array, PinnedArray) and (offset := _place(array)) is not None:
        with Unobserved():
            tensor.set_(array.storage, offset // array.itemsize, tensor.shape, tensor.stride())
    return tensor
