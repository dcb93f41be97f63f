"""Random numbers. A launch draws a seed at once, so that no later call can change its numbers."""

import copy
from collections import deque
from typing import Any

import torch

from streamscope.emulator.memory import CUDA, Unobserved, is_cuda

_Plain = torch.Generator
_on_device: dict[int, torch.Generator] = {}  # by their address in C++: torch passes on a new Python object


class _AnyGenerator(type(_Plain)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Plain)


class Generator(_Plain, metaclass=_AnyGenerator):
    """`torch.Generator`. Only the one for the device is of this class."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if not is_cuda(torch.device(device)):
            return _Plain(device)
        generator = super().__new__(cls)
        _on_device[generator._cdata] = generator  # type: ignore[attr-defined]
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return CUDA

    def __reduce__(self) -> Any:
        return Generator, (CUDA,), super().__reduce__()[2]

    def clone_state(self) -> torch.Generator:
        return copy.copy(self)


default = Generator("cuda")


def check(generator: torch.Generator | None, *, is_for_device: bool) -> None:
    if generator is not None and (generator._cdata in _on_device) != is_for_device:  # type: ignore[attr-defined]
        wanted, found = ("cuda", "cpu") if is_for_device else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


class Seeds:
    """One operation's. In a graph it draws a new one for each replay."""

    def __init__(self, source: torch.Generator | None) -> None:
        check(source, is_for_device=True)
        self._source, self._drawn = source or default, deque[int]()

    def draw(self) -> None:
        with Unobserved():
            self._drawn.append(int(torch.randint(1 << 62, (), generator=self._source, device="cpu")))

    def next_generator(self) -> torch.Generator:
        return _Plain().manual_seed(self._drawn.popleft())
