"""What would remove a wait. A remedy must fit its case, so many waits get none. A test applies each one."""

import re
from enum import StrEnum

from streamscope.analysis import causes
from streamscope.tracing.host_thread import Span
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import OpInfo


class Remedy(StrEnum):
    KEEP_NUMBER = "keep that number on the device, and read it once at the end"
    KEEP_TENSOR = "unless the next step needs them, keep the results on the device, and read them at the end"
    CHOOSE = "choose with torch.where, or collect the flags and test them at the end"
    MASK = "keep the shape as it is, with torch.where(mask, a, b)"
    NONZERO = "give the count to torch.nonzero_static, or use the mask in torch.where(mask, a, b)"
    BINCOUNT = "count into a tensor of a known size, with index_add_"
    OUTPUT_SIZE = "pass output_size="
    NUM_CLASSES = "pass num_classes="
    UNCHECKED = "call its _ex form, such as torch.linalg.inv_ex, which does not check"
    CONSTANT = "make a constant only once. Copy other data with .pin_memory().to(device, non_blocking=True)"
    INDEX = "use a slice, or make the index once, as a tensor on the device"
    FILL = "write x[i].fill_(number), which needs no copy"
    NUMBER_ON_DEVICE = "make the number once, as a tensor on the device"
    PIN = "copy a constant only once, or use .pin_memory() and non_blocking=True"
    LOADER = "give the DataLoader pin_memory=True, and copy with non_blocking=True"
    NON_BLOCKING = "add non_blocking=True. The memory is already pinned"
    REUSED = "if the host refills this memory, pin a new tensor each time. Only then add non_blocking=True"
    OTHER_STREAM = "Another stream must then call wait_stream before it uses the copy"
    FUSED = "give the optimizer fused=True"
    VALIDATE = "pass validate_args=False to the distribution"
    IS_CAUSAL = "say whether the mask is causal, with is_causal= or tgt_is_causal="
    CAPTURE = "capture once, and then only replay"
    UNSET = "unset CUDA_LAUNCH_BLOCKING"
    REMOVE = "unless it is for a clock, remove it. Reading a tensor waits by itself"


# These are options, so they also help if the wait is in a library's code.
_BY_REASON = {
    causes.SCALER: Remedy.FUSED,
    causes.VALIDATION: Remedy.VALIDATE,
    causes.MASK_CHECK: Remedy.IS_CAUSAL,
    causes.BLOCKING_LAUNCH: Remedy.UNSET,
}
# For each reason, patterns for the name of the call and its operators. The first that fits is taken.
_BY_CALL = {
    causes.NUMBER: {
        r"one_hot": Remedy.NUM_CLASSES,
        r"__bool__|is_nonzero": Remedy.CHOOSE,
        r"^Tensor\.(item|__float__|__int__|__format__) |^(cuda|hip)\w+ item": Remedy.KEEP_NUMBER,
    },
    causes.SIZE: {
        r"repeat_interleave": Remedy.OUTPUT_SIZE,
        r"__[gs]etitem__|masked_select| index": Remedy.MASK,
        r"nonzero|argwhere": Remedy.NONZERO,
        r"bincount": Remedy.BINCOUNT,
    },
    causes.INDEX: {
        r"at indices": Remedy.NUMBER_ON_DEVICE,
        r"set a number": Remedy.FILL,
        r"__[gs]etitem__": Remedy.INDEX,
    },
    causes.VALUES: {r"^(print|Tensor\.tolist) ": Remedy.KEEP_TENSOR},
    causes.CAPTURE: {r"": Remedy.CAPTURE},
    causes.LINALG: {r"(linalg_|\.)(inv|inverse|cholesky|solve|lu_factor) ": Remedy.UNCHECKED},
}
_RECENT_MARKS = 1000
_COPIES = (causes.BLOCKING_COPY, causes.PAGEABLE_DOWNLOAD, causes.PAGEABLE_UPLOAD)
_PASSES_IT_ON = re.compile(r"torch/(_tensor|overrides|functional|nn/functional|utils/_device)\.py")


def remedy_for(recording: Recording, wait: Span, reason: str) -> str:
    operators = causes.operators_of(wait)
    if remedy := _BY_REASON.get(reason):
        return "" if remedy == Remedy.FUSED and not _can_fuse(recording, wait) else remedy
    innermost = next((each for each in reversed(wait.stack) if each.source), wait)
    library = innermost.source if innermost.kind == "library" else wait.library
    if library and not _PASSES_IT_ON.match(library.replace("\\", "/")):
        return ""  # the line that would have to change is not the user's
    if reason in _COPIES and operators and (copy := _last_awaited(recording, wait)):
        return _for_copy(recording, wait, copy, is_reused="reused buffer" in operators)
    if wait.name in ("torch.cuda.synchronize", "Stream.synchronize") and reason == causes.ASKED:
        return "" if _may_need_order(recording) else Remedy.REMOVE
    call = " ".join([wait.name, *operators, ""])
    return next((each for words, each in _BY_CALL.get(reason, {}).items() if re.search(words, call)), "")


def _can_fuse(recording: Recording, wait: Span) -> bool:
    """Only some optimizers have the option, and with it Lightning refuses to clip gradients."""
    marks = (each.name for each in recording.threads[wait.thread].marks[-_RECENT_MARKS:])
    optimizers = {name.partition("#")[2] for name in marks if name.startswith("Optimizer.step#")}
    clips = "lightning" in wait.library and any(each.name == "_foreach_norm" for each in recording.table)
    return optimizers <= {"Adam.step", "AdamW.step", "SGD.step"} and not clips


def _last_awaited(recording: Recording, wait: Span) -> OpInfo | None:
    op = recording.op_before(wait.awaited[0]) if len(wait.awaited) == 1 else None
    return op.info if op else None


def _for_copy(recording: Recording, wait: Span, copy: OpInfo, *, is_reused: bool) -> str:
    if copy.kind != "upload":  # with non_blocking=True, the host would read a download too early
        return Remedy.KEEP_TENSOR if copy.kind == "download" else ""
    if is_reused or (copy.memory == "pinned" and recording.kind == "profile"):  # a profile does not say
        remedy = Remedy.REUSED
    elif wait.name.lower().endswith(("tensor", "asarray")):  # these take no non_blocking
        remedy = Remedy.CONSTANT
    elif copy.memory == "pinned":
        remedy = Remedy.NON_BLOCKING
    elif copy.memory == "pageable":
        remedy = Remedy.LOADER if _follows_loader(recording, wait) else Remedy.PIN
    else:
        return ""
    return f"{remedy}. {Remedy.OTHER_STREAM}" if _n_streams(recording) > 1 else remedy


def _follows_loader(recording: Recording, wait: Span) -> bool:
    """Whether a DataLoader has given a batch, and no kernel has been launched since."""
    marks = (each for each in reversed(recording.threads[wait.thread].marks) if each.end <= wait.begin)
    batch = next((each for each in marks if each.name.startswith("enumerate(DataLoader)")), None)
    return batch is not None and not recording.launches_kernel(batch.end, wait.begin)


def _n_streams(recording: Recording) -> int:
    return sum(bool(track.ops) for track in recording.tracks)


def _may_need_order(recording: Recording) -> bool:
    """Only a second stream can race, or a copy of pinned memory that does not wait for itself."""
    if _n_streams(recording) > 1:
        return True
    n_pinned = sum(recording.table[i].memory == "pinned" for track in recording.tracks for i in track.ops)
    waits = (span for thread in recording.threads for span in thread.waits if causes.operators_of(span))
    n_blocking = sum(
        bool(op and op.memory == "pinned") for op in (_last_awaited(recording, w) for w in waits)
    )
    return n_pinned > n_blocking
