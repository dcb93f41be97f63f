"""Why a call blocked, in plain words. `remedies.py` says what would free the host."""

import re
from typing import NamedTuple

from streamscope.tracing.host_thread import Span
from streamscope.tracing.known_callers import operator_inside
from streamscope.tracing.records import OpInfo


class Cause(NamedTuple):
    reason: str
    remedy: str = ""


NUMBER = "the host needs a number from the device"
VALUES = "the host needs the tensor's values"
SIZE = "the result's size depends on the data"
INDEX = "an index or a number must first be copied from the host"
BLOCKING_COPY = "a copy without non_blocking=True blocks until it has run"
PAGEABLE_DOWNLOAD = "a copy to pageable memory blocks until it has run"
PAGEABLE_UPLOAD = "a copy from pageable memory blocks until CUDA has taken the bytes"
LINALG = "the host checks the result for errors, such as a singular matrix"
CAPTURE = "torch lets the device finish before a capture"
SCALER = "GradScaler asks the device whether a gradient overflowed"
VALIDATION = "the distribution checks its values on the host"
MASK_CHECK = "the Transformer compares its mask with a causal one"
BLOCKING_LAUNCH = "every launch waits for its kernel"
ASKED = "the program asked to wait"
WEIGHTS = "saving, loading or moving a model copies each tensor, and waits for it"
_PROFILER = "the profiler waits for the device as it stops"

# From Module.to on, these are not torch's operators, but our words for what the program did.
_BY_OPERATOR = {
    **dict.fromkeys(["nonzero", "argwhere", "masked_select", "bincount", "repeat_interleave"], SIZE),
    **dict.fromkeys(["_unique", "_unique2", "unique_dim", "unique_consecutive"], SIZE),
    **dict.fromkeys(["item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"], NUMBER),
    "_linalg_check_errors": LINALG,
    **dict.fromkeys(["Module.to", "load_state_dict", "torch.save", "torch.load"], WEIGHTS),
    **dict.fromkeys(["upload", "set a number", "set a number at indices"], INDEX),
    "reused buffer": BLOCKING_COPY,
    "read": VALUES,
    "capture": CAPTURE,
    "profiler": _PROFILER,
    "GradScaler.step": SCALER,
    "is_causal": MASK_CHECK,
    "validate_args": VALIDATION,
}
_BY_KIND = {
    "queue full": "the queue is full, so a launch blocks until there is room",
    "implicit wait": "CUDA lets the device finish before it maps or frees memory, as empty_cache() does",
    "blocking launch": BLOCKING_LAUNCH,
    "drain": "the queue is left to empty before a pause or the end",
}
# A full queue only shows that the host is far ahead, and the others come from watching the program.
NOT_THE_PROGRAMS = (_BY_KIND["queue full"], _BY_KIND["drain"], _PROFILER)


def operators_of(wait: Span) -> list[str]:
    """From the outermost to the innermost."""
    names = (s.name if s.kind == "operator" else operator_inside(s.name, s.source) for s in wait.stack)
    return [name.removeprefix("aten::") for name in names if name]


def cause_of_call(kind: str, operator: str) -> Cause:
    """Of a script's wait, before it is recorded."""
    operators = [operator.removeprefix("aten::")] if operator else []
    return Cause(_BY_KIND.get(kind) or _of_operators(kind, operators) or ASKED)


def _of_operators(kind: str, operators: list[str], copy: OpInfo | None = None) -> str:
    if reason := next(filter(None, map(_BY_OPERATOR.get, operators)), None):
        return reason
    if kind == "pageable copy":
        return PAGEABLE_UPLOAD if copy and copy.kind == "upload" else PAGEABLE_DOWNLOAD
    if "copy_" in operators:
        return BLOCKING_COPY
    if kind == "blocking copy":
        return "this copy is not asynchronous"
    return f"{operators[0]} needs a result from the device" if operators else ""


def reason_of(wait: Span, copy: OpInfo | None, *, is_profile: bool, ends_a_torch_profile: bool) -> str:
    """`copy` is the last operation that it waited for, if that is a copy to or from the host."""
    stack = wait.stack
    if wait.kind == "implicit wait" and re.search("Launch|Load|Unload", wait.name):
        return "CUDA lets the device finish before it loads code, at a kernel's first use"
    if reason := _BY_KIND.get(wait.kind) or _BY_KIND.get(stack[0].kind):
        return reason
    if any(each.kind == "library" and "torch/autograd/profiler" in each.source for each in stack):
        return _PROFILER
    if reason := _of_operators(wait.kind, operators_of(wait), copy):
        return reason
    if is_profile and not any(each.source for each in stack):
        # Since torch 2.3, .item() copies to pinned memory, and then waits for the stream.
        if copy and copy.kind == "download" and 0 < copy.bytes <= 8 and "StreamSynchronize" in wait.name:
            return "it waits for the copy of one number, as .item() does"
        if ends_a_torch_profile and "DeviceSynchronize" in wait.name:
            return "it is the last call, so probably the profiler's own, as it stops"
    return ASKED
