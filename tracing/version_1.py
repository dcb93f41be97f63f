"""Reads format version 1, which said in names what now has fields of its own."""

from streamscope.tracing import records
from streamscope.tracing.records import Call, CallKind, KernelFamily, OpInfo, Record

_CALL_KINDS: dict[str, CallKind] = {
    "decode": "enqueue",
    "sample": "sample",
    "other_work": "work",
    "drain": "drain",
    "queue full": "queue full",
    "pageable copy": "pageable copy",
    "blocking copy": "blocking copy",
}


def upgraded(record: Record) -> Record:
    match record:
        case records.Calls():
            record.calls = [call and _call(call) for call in record.calls]
        case records.OpTable():
            record.entries = list(map(_operation, record.entries))
        case records.StreamOpened(name):
            record.kind = "stage" if name.startswith("stage") else "copy" if name == "copy" else "compute"
        case records.RunInfo(device="cuda"):
            record.event_cost = records.EventCost(0, 0)  # it was not measured
        case records.HostLoop(lines=[signature, *_]):
            record.name = signature.removeprefix("def ").partition("(")[0]
    return record


def _call(call: Call) -> Call:
    return Call(*call[:3], _CALL_KINDS.get(call.name, "wait" if call.awaited else "other"))


def _operation(info: OpInfo) -> OpInfo:
    family: KernelFamily = "attention" if "attention" in info.kernel else "small"
    if info.kernel.startswith(("mat", "fused")):
        family = "product"
    return info._replace(family=family, is_learners=info.name.startswith("yours: "))
