"""One of torch's operations as queued work: its results are allocated now, and filled when it runs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch

from streamscope.emulator import memory, seeds
from streamscope.emulator.copies import call_name
from streamscope.emulator.costs import Cost, cost_of
from streamscope.emulator.gpu import gpu, unsupported
from streamscope.emulator.indexing import narrowed_by_indices
from streamscope.emulator.memory import DeviceMemory, mark_of, on_device, operand
from streamscope.emulator.queues import Work
from streamscope.emulator.refusals import check_overlap
from streamscope.emulator.shapes import Given, Layout, OperatorCall, mapped, plan_for, with_tensors
from streamscope.emulator.storages import empty_outs, into_outs, resized
from streamscope.tracing.records import OpInfo

_WEIGHTS_NUMBERS = cycle(range(1, 4096))  # so the table of operations cannot grow for ever
_ONLY_ALLOCATE = {f"aten::{new}empty{form}" for new in ("", "new_") for form in ("", "_like", "_strided")}


class OperatorLaunch:
    """Its tensors are all on the device, but for single numbers."""

    def __init__(self, call: OperatorCall, marks: list[Any]) -> None:
        self._call, self._marks = call, marks
        self._operands = list(map(operand, call.tensors, marks))
        self._outputs: list[torch.Tensor | None] = []
        self._accesses: list[Any] = []
        self.result: Any = None

    def prepare(self) -> list[Work]:
        call = self._call
        plan = plan_for(call, [each.layout for each in self._operands])
        if call.schema.written:
            check_overlap(call.op, call.tensors, [name in call.schema.written for name in call.names])
        for i, layout in plan.resized:
            self._operands[i] = operand(tensor := resized(call.tensors[i], layout), mark_of(tensor))
        self.result = mapped(plan.results, self._allocated, (Layout, Given))
        if call.schema.name in _ONLY_ALLOCATE and not torch.are_deterministic_algorithms_enabled():
            mark_of(self.result).note_empty()
            return []
        if not plan.in_float32 and call.schema.out_variant and self._outputs[0] is not None:
            return [self._work(partial(call.schema.out_variant._op, out=self._outputs[0]), plan.cost)]
        function = plan.in_float32 or call.op._op
        return [self._work(partial(_run_into, self._outputs, call.schema.name, function), plan.cost)]

    def _allocated(self, layout: Layout | Given) -> torch.Tensor:
        if isinstance(layout, Given):
            self._outputs.append(None)
            return self._call.tensors[layout.position]
        tensor = memory.empty_on_device(*layout)
        (output,) = mark_of(tensor).operands.values()
        self._outputs.append(output.view)
        self._accesses.append(output.writes)
        return tensor

    def run_and_wait(self, operator: str) -> Any:
        """Its results cannot be allocated beforehand, so the worker's own are taken over."""
        call, queue, outcome = self._call, gpu.current, []
        outs = call.outs()

        def run(*args: Any, **kwargs: Any) -> None:
            try:
                outcome.append(call.op(*args, **kwargs | empty_outs(outs)))
            except Exception as error:  # the host is still in the call, so the call raises it
                outcome.append(error)

        gpu.allow_wait(queue)
        gpu.launch(call.schema.name, lambda: [self._work(run, cost_of(call.op, *call.arguments, ()))])
        gpu.wait(call_name(call.schema.name), [queue.mark()], operator=operator)
        if isinstance(result := outcome.pop(), Exception):
            raise result
        if outs:
            return into_outs(outs, result)
        return (
            call.tensors[0] if call.schema.written else mapped(result, lambda each: on_device(each.clone()))
        )

    def _work(self, function: Callable[..., object], cost: Cost) -> Work:
        schema, n_outputs = self._call.schema, len(self._accesses)
        args, kwargs = with_tensors(self._call.arguments, [each.view for each in self._operands])
        for name, each in zip(self._call.names, self._operands, strict=True):
            if each.reads and schema.reads_arguments:
                self._accesses.append(each.writes if name in schema.written else each.reads)
        work = Work(_with_weights(cost.info_now()), self._accesses, amounts=cost.amounts)
        if schema.has_generator:
            drawn = seeds.Seeds(kwargs.pop("generator", None))
            function, work.before_launch = partial(_with_generator, drawn, function), drawn.draw
        work.function = partial(function, *args, **kwargs)
        narrowed_by_indices(work, n_outputs, schema.name, args)
        return work


def _with_weights(info: OpInfo) -> OpInfo:
    """Twenty equal layers would otherwise look like twenty turns of the script's loop."""
    call = gpu.thread.call
    for each in call.args[:3] if call and info.family == "product" else ():
        if isinstance(each, torch.nn.Parameter) and isinstance(mark := mark_of(each), DeviceMemory):
            mark.weights = mark.weights or next(_WEIGHTS_NUMBERS)
            return info._replace(weights=mark.weights)
    return info


def _with_generator(
    drawn: seeds.Seeds, function: Callable[..., object], /, *args: Any, **kwargs: Any
) -> None:
    function(*args, **kwargs, generator=drawn.next_generator())


def _run_into(
    outputs: Sequence[torch.Tensor | None],
    name: str,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    results: list[torch.Tensor] = []
    mapped(function(*args, **kwargs), results.append)
    for output, result in zip(outputs, results, strict=True):
        if output is not None:
            if output.shape != result.shape:
                raise unsupported(f"{name} on these shapes")
            output.copy_(result)
