"""Writes small profiles with the traits of real ones, in each of the formats. Times are in µs."""

import gzip
import json
import random
import re
import sqlite3
from contextlib import closing
from decimal import Decimal
from itertools import count

from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report

FORMS = ["torch", "torch gzipped", "torch 2021", "rocm", "nsight"]
_OLD_CATEGORIES = {
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
    "gpu_memset": "Memset",
    "cuda_runtime": "Runtime",
    "cpu_op": "Operator",
    "user_annotation": "Operator",
}
_NSIGHT_TABLES = {
    "StringIds": "id INTEGER PRIMARY KEY, value",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, end, globalTid, correlationId, nameId",
    "NVTX_EVENTS": "start, end, globalTid, text",
    "CUPTI_ACTIVITY_KIND_KERNEL": "start, end, globalPid, deviceId, streamId, correlationId, demangledName",
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": "start, end, globalPid, deviceId, streamId, correlationId",
    "CUPTI_ACTIVITY_KIND_MEMSET": "start, end, globalPid, deviceId, streamId, correlationId, bytes",
    "CUPTI_ACTIVITY_KIND_MEMCPY": "start, end, globalPid, deviceId, streamId, correlationId, bytes, "
    "copyKind, srcKind, dstKind",
    "CUPTI_ACTIVITY_KIND_OVERHEAD": "start, end, globalTid, nameId",
}


class Profile:
    def __init__(self):
        self.events, self._correlations = [], count(1000)
        self.process = self.thread = 100
        self.device = 0

    def add(self, category, name, begin, end, **args):
        where = {"pid": self.process, "tid": self.thread}
        self.events.append({"cat": category, "name": name, "begin": begin, "end": end, **where, "args": args})

    def call(self, name, begin, end, correlation=None):
        correlation = correlation or next(self._correlations)
        self.add("cuda_runtime", name, begin, end, correlation=correlation)
        return correlation

    def work(self, correlation, start, end, name="gemm", stream=7, category="kernel", **args):
        self.add(
            category, name, start, end, correlation=correlation, device=self.device, stream=stream, **args
        )

    def launch(self, at, start, end, name="gemm", stream=7, cost=5):
        self.work(self.call("cudaLaunchKernel", at, at + cost), start, end, name, stream)

    def copy(
        self, call, moved, kind="DtoH (Device -> Pageable)", n_bytes=4, name="cudaMemcpyAsync", stream=7
    ):
        self.work(self.call(name, *call), *moved, f"Memcpy {kind}", stream, "gpu_memcpy", bytes=n_bytes)

    def target(self, correlation, stream=-1, event=None):
        """As `cuda_sync` says it. An event is its stream, and the call that recorded it."""
        names = ("wait_on_stream", "wait_on_cuda_event_record_corr_id")
        self.work(
            correlation, 0, 0, "Sync", stream, "cuda_sync", **dict(zip(names, event or (), strict=False))
        )

    def as_text(self):
        """As torch.profiler writes it, with the events in the order in which they were added."""
        return _as_json(self.events, "torch", None)

    def save(self, path, form="torch", origin=None):
        events = random.Random(0).sample(self.events, len(self.events))  # no real file is sorted
        if form == "nsight":
            _save_database(path, events)
        else:
            content = _as_json(events, form, origin).encode()
            path.write_bytes(gzip.compress(content) if "gzipped" in form else content)
        return path

    def opened(self, folder, form="torch", **options):
        (folder / "profile").unlink(missing_ok=True)
        return read_recording(self.save(folder / "profile", form, **options))

    def report(self, folder, form="torch", **options):
        return json.loads(json.dumps(report(self.opened(folder, form, **options))))


def _as_json(events, form, origin):
    origin = origin if origin is not None else 1_623_142_623_636_426 if "2021" in form else 6_500_000_000_000
    written = []
    for event in events:
        category, name, args = event["cat"], event["name"], dict(event["args"])
        begin, end = Decimal(str(event["begin"])), Decimal(str(event["end"]))
        if form == "rocm" and category == "cuda_runtime":
            name, args["stream"] = name.replace("cuda", "hip"), "0x0"
        if form == "rocm" and "bytes" in args:
            args["bytes"] = str(args["bytes"])
        each = {
            "ph": "X",
            "cat": category,
            "name": name,
            "pid": event["pid"],
            "tid": event["tid"],
            "args": args,
        }
        if "2021" in form:
            each |= {"cat": _OLD_CATEGORIES.get(category, category), "tid": str(event["tid"])}
        times = f', "ts": {0 if args.get("lost") else origin + begin}, "dur": {end - begin}}}'
        written.append(json.dumps(each)[:-1] + times)
    written.append('{"ph": "M", "name": "process_name", "pid": "Spans", "args": {"name": "python"}}')
    about = '"schemaVersion": 1, "displayTimeUnit": "ms", "deviceProperties": [{"id": 0, "name": "A GPU"}]'
    return f'{{{about}, "traceEvents": [\n' + ",\n".join(written) + "\n]}"


def _save_database(path, events):
    """Only the tables that have rows, and only some of their columns."""
    strings, rows = {}, []

    def string(text):
        return strings.setdefault(text, len(strings))

    for event in events:
        name, args = event["name"], event["args"]
        times = [10**9 + round(1000 * event[edge]) for edge in ("begin", "end")]
        process = (1 << 48) | event["pid"] << 24
        on_device = [*times, process, args.get("device"), args.get("stream"), args.get("correlation")]
        match event["cat"]:
            case "cuda_runtime":
                rows.append(
                    (
                        "RUNTIME",
                        [*times, process | event["tid"], args["correlation"], string(f"{name}_v3020")],
                    )
                )
            case "cpu_op" | "user_annotation":
                suffix = ", op_id = 7" if event["cat"] == "cpu_op" else ""
                rows.append(("NVTX_EVENTS", [*times, process | event["tid"], name + suffix]))
            case "kernel":
                rows.append(("KERNEL", [*on_device, string(name)]))
            case "graph":
                rows.append(("GRAPH_TRACE", on_device))
            case "gpu_memset":
                rows.append(("MEMSET", [*on_device, args["bytes"]]))
            case "gpu_memcpy":
                way, *kinds = re.search(r"(\w+) \((\w+) -> (\w+)", name).groups()
                memory = [["Pageable", "Pinned", "Device"].index(kind) for kind in kinds]
                rows.append(
                    ("MEMCPY", [*on_device, args["bytes"], {"HtoD": 1, "DtoH": 2, "DtoD": 8}[way], *memory])
                )
            case "overhead":
                rows.append(("OVERHEAD", [*times, process | event["tid"], string(name)]))
    rows += [("StringIds", [number, text]) for text, number in strings.items()]
    with closing(sqlite3.connect(path)) as database, database:
        for name, row in rows:
            table = next(each for each in _NSIGHT_TABLES if each.endswith(name))
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({_NSIGHT_TABLES[table]})")
            database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def training(n_steps=3):
    """In each step of 10 ms: a forward pass, a backward pass from a second thread, and `loss.item()`.

    Each has 21 kernels and a copy, keeps the device busy for 8,102 µs, and waits for 7,010 and then 5.
    """
    profile = Profile()
    for step in range(n_steps):
        t = 10_000 * step
        profile.add("user_annotation", f"ProfilerStep#{step + 5}", t, t + 10_000)
        profile.add("python_function", "train.py(12): train_step", t + 1, t + 9_000)
        for i in range(20):
            profile.thread = 100 if i < 10 else 101
            profile.add("cpu_op", "aten::mm", t + 10 + 50 * i, t + 50 + 50 * i)
            name = "void cutlass::Kernel<cutlass_80_tensorop_gemm>(Params)"
            profile.launch(t + 20 + 50 * i, t + 100 + 400 * i, t + 500 + 400 * i, name)
        profile.thread = 100
        profile.launch(t + 1_050, t + 8_200, t + 8_300, "ncclKernel_AllReduce(ncclWork*)", stream=20)
        profile.add("python_function", "torch/_tensor.py(900): __float__", t + 1_080, t + 8_150)
        profile.add("cpu_op", "aten::item", t + 1_090, t + 8_140)
        profile.add("cpu_op", "aten::_local_scalar_dense", t + 1_095, t + 8_135)
        profile.copy((t + 1_100, t + 8_110), (t + 8_100, t + 8_102))
        profile.call("cudaStreamSynchronize", t + 8_120, t + 8_125)
    return profile
