"""Launches and copies name no stream and no GPU: torch and Triton use the thread's current ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """`torch.cuda.stream` alone ends by making GPU 0 current, which takes memory there for a context."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield
