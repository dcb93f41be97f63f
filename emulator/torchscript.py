"""TorchScript runs in C++, where all our tensors are the CPU's, and where `tolist` reads memory unseen.

So we run a copy of its graph, in which our own operations answer where a tensor is, move it, and wait for it.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from streamscope.emulator import functions, memory
from streamscope.emulator.copies import read_values
from streamscope.emulator.gpu import gpu

_IN_PLACE_OF: dict[str, tuple[str, Callable[..., Any]]] = {
    "prim::device": ("device(Tensor x) -> Device", lambda x: x.device),
    "prim::is_cuda": ("is_cuda(Tensor x) -> bool", lambda x: x.is_cuda),
    "prim::is_cpu": ("is_cpu(Tensor x) -> bool", lambda x: x.is_cpu),
    "aten::get_device": ("get_device(Tensor x) -> int", lambda x: x.get_device()),
    "aten::cpu": ("cpu(Tensor(a) x) -> Tensor(a)", lambda x: x.cpu()),
    "aten::cuda": ("cuda(Tensor(a) x) -> Tensor(a)", lambda x: x.cuda()),
}
_BEFORE: dict[str, Callable[..., Any]] = {
    "values(Tensor(a) x) -> Tensor(a)": lambda x: read_values(x, "Tensor.tolist"),
    "to(Tensor(a) x, Device? device, bool non_blocking) -> Tensor(a)": (
        lambda x, device, non_blocking: x.to(device, non_blocking=non_blocking) if device else x
    ),
}

_plain_call = torch._C.ScriptFunction.__call__


@cache
def _operations() -> torch.library.Library:
    """They last as long as this object does."""
    library = torch.library.Library("streamscope", "DEF")
    for schema, function in [*_IN_PLACE_OF.values(), *_BEFORE.items()]:
        library.impl(library.define(schema), functions.as_script(function), "CompositeImplicitAutograd")
    return library


@cache
def _rewritten(original: Any) -> Any:
    graph, _ = original.copy(), _operations()
    torch._C._jit_pass_inline(graph)

    def ours(name: str, before: Any, *inputs: Any) -> Any:
        graph.setInsertPoint(before)
        return graph.insert(f"streamscope::{name}", list(inputs))

    for node in graph.findAllNodes("prim::tolist"):
        node.replaceInput(0, ours("values", node, node.inputsAt(0)))
    for node in graph.findAllNodes("aten::to") + graph.findAllNodes("aten::type_as"):
        names = [each.name for each in torch._C.parse_schema(node.schema()).arguments]
        given = dict(zip(names, node.inputs(), strict=True))
        if "device" in given or "other" in given:
            graph.setInsertPoint(node)
            non_blocking = given.get("non_blocking") or graph.insertConstant(False)
            device = given.get("device") or ours("device", node, given["other"])
            node.replaceInput(0, ours("to", node, given["self"], device, non_blocking))
        if "device" in given:  # to torch, that is where it already is
            node.replaceInput(names.index("device"), graph.insertConstant(torch.device("cpu")))
    for kind in _IN_PLACE_OF:
        for node in graph.findAllNodes(kind):
            node.output().replaceAllUsesWith(ours(kind.partition("::")[2], node, *node.inputs()))
            node.destroy()
    return torch._C._create_function_from_graph("torchscript", graph)


def calling(plain: Callable[..., Any]) -> Callable[..., Any]:
    """In place of the `__call__` of a scripted function or method, which no mode sees."""

    def torchscript(code: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [code.owner, *args] if isinstance(code, torch._C.ScriptMethod) else list(args)
        rest = code.schema.arguments[len(given) :]
        defaults = {each.name: each.default_value for each in rest if each.has_default_value()}
        named = defaults | kwargs
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            # A trace is to hold torch's own operations, and torch has its own words for wrong arguments.
            if torch._C._is_tracing() or named.keys() != {each.name for each in rest}:
                return plain(code, *args, **kwargs)
            result = _plain_call(_rewritten(code.graph), *given, *(named[each.name] for each in rest))
        gpu.thread.has_undecided = False  # what it made on the host stays there
        return result

    return lambda *args, **kwargs: functions.mode.__torch_function__(torchscript, (), args, kwargs)


def loading(plain: Callable[..., Any]) -> Callable[..., Any]:
    """In place of `torch.jit.load`."""

    @wraps(plain)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if map_location is not None and memory.is_cuda(torch.device(map_location)):
            return plain(f, "cpu", *args, **kwargs).cuda()
        return plain(f, map_location, *args, **kwargs)

    return load
