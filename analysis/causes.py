"""Why a call blocked, in plain words, and what would free the host."""

import re
from typing import NamedTuple

from streamscope.tracing.host_thread import Span
from streamscope.tracing.records import OpInfo


class Cause(NamedTuple):
    reason: str
    remedy: str


_NUMBER = Cause(
    "the host needs a number from the device", "keep that number on the device, or read it less often"
)
_PROBABLY_NUMBER = Cause("it waits for the copy of one number, as .item() does", _NUMBER.remedy)
_SIZE = Cause(
    "the result's size depends on the data", "use an operation with a fixed size, such as torch.where"
)
_PIN = "use pinned memory and non_blocking=True"
_PAGEABLE_DOWNLOAD = Cause("a copy to pageable memory blocks until it has run", _PIN)
_PAGEABLE_UPLOAD = Cause("a copy from pageable memory blocks until CUDA has taken the bytes", _PIN)
_BLOCKING_COPY = Cause("a copy without non_blocking=True blocks until it has run", _PIN)
_PROFILER = Cause("the profiler waits for the device as it stops", "")
_PROBABLY_PROFILER = Cause("it is the last call, so probably the profiler's own, as it stops", "")
ASKED = Cause("the program asked to wait", "wait later, and only for the event that is needed")

_LOADING = Cause("CUDA lets the device finish before it loads code", "run a few steps before you record")

_BY_OPERATOR = {
    # These three are a script's.
    "capture": Cause("torch lets the device finish before a capture", "capture once, and then replay"),
    "read": Cause("the host needs the tensor's values", "read them later or less often"),
    "upload": Cause(
        "an index or a number must first be copied from the host", "keep it in a tensor on the device"
    ),
    **dict.fromkeys(["nonzero", "argwhere", "masked_select", "bincount", "repeat_interleave"], _SIZE),
    **dict.fromkeys(["_unique", "_unique2", "unique_dim", "unique_consecutive"], _SIZE),
    **dict.fromkeys(["item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"], _NUMBER),
}
_BY_KIND = {
    "queue full": Cause("the queue is full, so a launch blocks until there is room", ""),
    "implicit wait": Cause(
        "CUDA lets the device finish before it maps or frees memory",
        "reuse memory, and do not call torch.cuda.empty_cache() in the loop",
    ),
    "blocking launch": Cause("every launch waits for its kernel", "unset CUDA_LAUNCH_BLOCKING"),
    "drain": Cause("the queue is left to empty before a pause or the end", ""),
}


def cause_of_call(kind: str, operator: str) -> Cause:
    """Of a script's wait, before it is recorded."""
    name = operator.removeprefix("aten::")
    copy = _PAGEABLE_DOWNLOAD if kind == "pageable copy" else _BLOCKING_COPY if name == "copy_" else None
    return _BY_KIND.get(kind) or _BY_OPERATOR.get(name) or copy or (_needs_result(name) if name else ASKED)


def _needs_result(operator: str) -> Cause:
    return Cause(f"{operator} needs a result from the device", "call it less often")


def cause_of(wait: Span, copy: OpInfo | None, *, is_profile: bool, ends_a_torch_profile: bool) -> Cause:
    """`copy` is the last operation that it waited for, if that is a copy to or from the host."""
    stack = wait.stack
    if wait.kind == "implicit wait" and re.search("Launch|Load|Unload", wait.name):
        return _LOADING
    if cause := _BY_KIND.get(wait.kind) or _BY_KIND.get(stack[0].kind):
        return cause
    operators = [each.name.removeprefix("aten::") for each in stack if each.kind == "operator"]
    if cause := next(filter(None, map(_BY_OPERATOR.get, operators)), None):
        return cause
    if wait.kind == "pageable copy":
        return _PAGEABLE_UPLOAD if copy and copy.kind == "upload" else _PAGEABLE_DOWNLOAD
    if "copy_" in operators:
        return _BLOCKING_COPY
    if wait.kind == "blocking copy":
        return Cause("this copy is not asynchronous", "queue it as an asynchronous copy, with pinned memory")
    if any(each.kind == "library" and "torch/autograd/profiler" in each.source for each in stack):
        return _PROFILER
    if operators:
        return _needs_result(operators[0])
    # Since torch 2.3, .item() copies to pinned memory, and then waits for the stream.
    is_number = copy and copy.kind == "download" and 0 < copy.bytes <= 8
    if (
        is_profile
        and is_number
        and "StreamSynchronize" in wait.name
        and not any(each.source for each in stack)
    ):
        return _PROBABLY_NUMBER
    if ends_a_torch_profile and "DeviceSynchronize" in wait.name and not any(each.source for each in stack):
        return _PROBABLY_PROFILER
    return ASKED
