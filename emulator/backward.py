"""Autograd as on a GPU: each node runs on the stream of its forward operation, with its hooks.

Only a gradient that goes from one stream to another orders them, and only that gets `record_stream`.
To torch all our tensors are the CPU's, so we also take a gradient back to the side that its tensor is on.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from streamscope.emulator.copies import to_side
from streamscope.emulator.gpu import gpu
from streamscope.emulator.memory import allocation_of, is_on_device
from streamscope.emulator.queues import Mark

_STREAM = "streamscope"  # in a node's metadata. It is None for a node of the host
_AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

Node = Any
Edges = Sequence[tuple[Node | None, int]]  # for each gradient, the node that gets it, and as which input
Gradients = Sequence[torch.Tensor | None]


def note_forward(tensors: Iterable[torch.Tensor]) -> None:
    """Gives the current stream to the nodes that were just made for these."""
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            node: Node = tensor.grad_fn
            if node is not None and _STREAM not in node.metadata:
                _note_new_nodes(node, gpu.stream if is_on_device(tensor) else None)


def _note_new_nodes(last: Node, stream: Any) -> None:
    last.metadata[_STREAM], new = stream, [last]
    for node in new:
        sides = []
        for earlier, _ in node.next_functions:
            notes = {_STREAM: stream} if earlier is None else earlier.metadata
            if type(earlier) is _AccumulateGrad:  # it keeps its first stream for as long as it lives
                notes[_STREAM] = (
                    (notes.get(_STREAM) or gpu.stream) if is_on_device(earlier.variable) else None
                )
            elif _STREAM not in notes:
                notes[_STREAM] = stream
                new.append(earlier)
            sides.append(notes[_STREAM] is not None)
        if (stream is None) in sides:
            node.register_hook(partial(_to_own_sides, sides))


def _to_own_sides(sides: list[bool], gradients: Gradients, _: object) -> Any:
    return tuple(
        each if each is None or is_on_device(each) == side else to_side(each, {"to_device": side})
        for each, side in zip(gradients, sides, strict=True)
    )


class BackwardPass:
    """torch does not say when a node begins. So `follow_node` looks whenever the current stream is needed."""

    def __init__(self) -> None:
        self.call, self.is_on_device = gpu.thread.call, False
        self._caller, self._streams = gpu.stream, set[Any]()
        self._node = self._outer_node = torch._C._current_autograd_node()
        self._ready: dict[Node, list[Mark]] = defaultdict(list)  # when each of its gradients will be
        self._filled: set[tuple[Node, int]] = set()
        self._sums: list[tuple[int, Node]] = []  # a gradient's allocation, and the node that it is added for

    def follow_node(self) -> None:
        if (node := torch._C._current_autograd_node()) is not self._node:
            self._node, self._sums = node, []
            if node is None or node is self._outer_node:
                self.finish()
            else:
                self._begin(node)

    def follow_sum(self, operands: Sequence[torch.Tensor]) -> None:
        """A second gradient for one input is added to the first, on the stream of the node that gets them."""
        self.follow_node()
        allocations = [id(allocation_of(each)) for each in operands] if self._sums else []
        if found := next((each for each in self._sums if each[0] in allocations), None):
            self._sums.remove(found)
            self._begin(found[1])

    def pass_on(self, edges: Edges, gradients: Gradients) -> None:
        self.follow_node()
        producer = self._caller if self._node is self._outer_node else self._stream_of(self._node)
        for (node, position), gradient in zip(edges, gradients, strict=True):
            if node is None or gradient is None or not is_on_device(gradient):
                continue
            if (consumer := self._stream_of(node)) != producer:
                gradient.record_stream(consumer)
                self._ready[node].append(gpu.record(producer.queue))
            if (node, position) in self._filled:
                self._sums.append((id(allocation_of(gradient)), node))
            self._filled.add((node, position))

    def finish(self) -> None:
        """The caller's stream waits for all of the pass."""
        gpu.thread.stream = self._caller
        for stream in sorted(self._streams - {self._caller}, key=hash):
            gpu.make_wait(self._caller.queue, gpu.record(stream.queue))
        self._streams.clear()

    def _stream_of(self, node: Node) -> Any:
        return node.metadata.get(_STREAM) or self._caller

    def _begin(self, node: Node) -> None:
        gpu.thread.stream = stream = self._stream_of(node)
        self.is_on_device = node.metadata.get(_STREAM) is not None
        self._streams.add(stream)
        for mark in self._ready.pop(node, []):
            gpu.make_wait(stream.queue, mark)


@contextmanager
def running(roots: Sequence[Any], gradients: Gradients) -> Iterator[None]:
    """A root is a tensor, or a `GradientEdge`."""
    note_forward(each for each in roots if isinstance(each, torch.Tensor))
    edges = [
        (each.grad_fn if isinstance(each, torch.Tensor) else each.node, each.output_nr) for each in roots
    ]
    this, outer, stream = BackwardPass(), gpu.thread.backward, gpu.stream
    with ExitStack() as hooks:
        nodes = _all_nodes(edges) if len(gpu.queues) > 1 else []
        if any(each.metadata.get(_STREAM) not in (stream, None) for each in nodes):
            this.pass_on(edges, gradients)
            for node in nodes:
                hooks.enter_context(node.register_hook(partial(_after_node, this, node.next_functions)))
        gpu.thread.backward = this
        try:
            yield
            this.finish()
        finally:
            gpu.thread.backward, gpu.thread.stream = outer, stream


def _after_node(backward: BackwardPass, edges: Edges, gradients: Gradients, _: object) -> None:
    if gpu.thread.backward is backward:  # another pass may go through the same node
        backward.pass_on(edges, gradients[: len(edges)])


def _all_nodes(edges: Edges) -> list[Node]:
    found, waiting = dict[Node, None](), list(edges)
    for node, _ in waiting:
        if node is not None and node not in found:
            found[node] = None
            waiting += node.next_functions
    return list(found)
