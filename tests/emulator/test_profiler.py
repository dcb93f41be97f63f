"""`torch.profiler` in a script that runs with no GPU. One script makes all the profiles."""

import gzip
import json
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from streamscope.analysis.report import report
from streamscope.profiles.events import NOT_FROM_A_GPU
from support.commands import streamscope
from support.recordings import opened

SCRIPT = Path(__file__).with_name("profiled_script.py")
LAUNCHES = {"cudaLaunchKernel", "cuLaunchKernelEx", "cudaGraphLaunch", "cudaMemcpyAsync"}


class Profiles:
    def __init__(self, folder):
        self.folder = folder

    def seen(self, name):
        """What the script learnt from torch's own objects."""
        return json.loads((self.folder / f"{name}.seen").read_text())

    def trace(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def events(self, name, *categories):
        return [each for each in self.trace(name)["traceEvents"] if each.get("cat") in categories]

    def names(self, name, *categories):
        return [each["name"] for each in self.events(name, *categories)]

    def recording(self, name):
        return opened(self.folder / f"{name}.json")


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiles")
    result = streamscope("run", "--device", "cpu", "--trace", folder / "run.jsonl", SCRIPT, folder)
    assert result.returncode == 0, result.stderr[-3000:]
    return Profiles(folder)


def waits_of(recording):
    return [wait for thread in recording.threads for wait in thread.waits]


def test_each_kernel_belongs_to_its_operator_in_both_passes(profiles):
    seen = profiles.seen("training")
    assert seen["kernels"]["aten::addmm"] == ["addmm"] * 2 and seen["kernels"]["aten::mm"] == ["mm"] * 3
    assert seen["kernels"]["aten::copy_"] == ["Memcpy HtoD (Pageable -> Device)"]
    assert seen["kernels"]["aten::_local_scalar_dense"] == ["Memcpy DtoH (Device -> Pinned)"]
    rows = seen["rows"]
    assert rows["AddmmBackward0"]["device"] == pytest.approx(rows["mm"]["device"])
    assert rows["forward"]["device"] >= rows["aten::linear"]["device"] > 0
    assert rows["aten::linear"]["device"] == pytest.approx(rows["addmm"]["device"])
    assert rows["aten::addmm"]["flops"] == 2 * 8 * (16 * 32 + 32 * 4)


def test_the_times_are_those_that_run_recorded(profiles):
    recording = opened(profiles.folder / "run.jsonl")
    run = [recording.op(0, i) for i in range(len(recording.tracks[0].ops))]
    ours = [op.end - op.start for op in run if op.info.name == "addmm"][:2]  # the script's first
    theirs = [1000 * each["dur"] for each in profiles.events("training", "kernel") if each["name"] == "addmm"]
    assert theirs == pytest.approx(ours, rel=0.01, abs=2)  # the two clocks' rates differ a little


def test_a_table_has_the_devices_columns_and_says_where_its_times_are_from(profiles):
    tables = profiles.seen("tables")
    assert all(
        table.endswith(f"{NOT_FROM_A_GPU}\n") and "Self CUDA time total" in table for table in tables.values()
    )
    assert "Self CUDA Mem" in tables["self_cuda_memory_usage"]
    assert "[[32], [8, 16], [16, 32], [], []]" in tables["shapes"]
    assert "profiled_script.py" in tables["stacks"]
    lines = (profiles.folder / "stacks.txt").read_text().splitlines()
    assert lines and all(
        "_train;" in line and "emulator/" not in line.replace("emulator/profiled", "") for line in lines
    )


def test_the_devices_memory_is_not_the_hosts(profiles):
    rows = profiles.seen("memory")["rows"]
    assert (rows["aten::ones"]["device_bytes"], rows["aten::ones"]["host_bytes"]) == (4096, 0)
    assert (rows["aten::zeros"]["device_bytes"], rows["aten::zeros"]["host_bytes"]) == (0, 400)
    assert (rows["aten::to"]["device_bytes"], rows["aten::to"]["host_bytes"]) == (512, 0)
    assert (rows["[memory]"]["device_bytes"], rows["[memory]"]["host_bytes"]) == (-4608, -400)


def test_a_program_of_the_host_has_the_profile_that_plain_python_gives(profiles, tmp_path):
    subprocess.run([sys.executable, SCRIPT, tmp_path, "host"], check=True, capture_output=True)
    ours, plain = profiles.seen("host")["rows"], Profiles(tmp_path).seen("host")["rows"]
    assert {name: row["count"] for name, row in ours.items()} == {
        name: row["count"] for name, row in plain.items()
    }
    assert ours["aten::linear"]["host_bytes"] == plain["aten::linear"]["host_bytes"] > 0


def test_our_own_calls_are_in_no_profile(profiles):
    expected = {"aten::add": 1, "aten::to": 2, "aten::copy_": 3, "aten::relu": 1, "aten::sum": 1}
    expected |= {"aten::item": 1, "aten::_local_scalar_dense": 1}
    for name in ("few", "few_without_cuda"):
        assert Counter(profiles.names(name, "cpu_op")) == expected
    assert not profiles.names("few_without_cuda", "kernel", "gpu_memcpy", "cuda_runtime")
    for name in ("few", "few_without_cuda", "training"):
        frames = profiles.events(name, "python_function")
        assert len({each["tid"] for each in frames}) == 1
        files = {Path(each["name"].partition("(")[0]).name for each in frames}
        ours = {"gpu.py", "operations.py", "functions.py", "tensors.py", "copies.py", "script_process.py"}
        only_through_us = {"overrides.py", "_ops.py", "simple_registry.py", "threading.py", "function.py"}
        assert "profiled_script.py" in files and not files & (ours | only_through_us)
        assert not [each for each in profiles.seen(name)["rows"] if "_ToSide" in each or "Dispatch" in each]
    assert any(each.endswith(": hook") for each in profiles.names("training", "python_function"))
    assert profiles.names("rarer", "cpu_op") == ["aten::empty", "aten::clone", "aten::resize_"]
    recurrent = [each for each in profiles.names("recurrent", "cpu_op") if "rnn" in each.lower()]
    node = "CudnnRnnBackward0"
    assert recurrent == [
        "aten::_cudnn_rnn",
        f"autograd::engine::evaluate_function: {node}",
        node,
        "aten::_cudnn_rnn_backward",
    ]
    assert "ToCopyBackward0" in profiles.seen("waits")["rows"]


def test_a_scripts_own_operation_shows_its_body(profiles):
    assert profiles.seen("custom")["kernels"]["aten::sin"] == ["sin"]
    assert any(each.endswith(": sine") for each in profiles.names("custom", "python_function"))


def test_only_cuda_gives_no_operator_and_a_toggle_leaves_out_its_part(profiles):
    assert set(profiles.seen("only_cuda")["rows"]) == {"cudaLaunchKernel", "neg", "cudaDeviceSynchronize"}
    assert profiles.names("toggled", "kernel") == ["sin", "tan"]
    assert profiles.names("toggled", "cpu_op") == ["aten::sin", "aten::cos"]


def test_the_file_has_the_waits_that_run_found(profiles):
    def inside(recording):
        return [each for each in waits_of(recording) if any(span.name == "waits" for span in each.stack)]

    run, file = inside(opened(profiles.folder / "run.jsonl")), inside(profiles.recording("waits"))
    assert [each.kind for each in file] == [each.kind for each in run]
    stream, copy = "cudaStreamSynchronize", "cudaMemcpyAsync"
    assert [each.name for each in file] == [
        *(stream, stream, stream, copy, copy, stream, stream, copy),
        *(stream, "cudaEventSynchronize", "cudaDeviceSynchronize"),
    ]
    causes = {each["cause"] for each in report(profiles.recording("waits"))["overall"]["waits"]}
    assert {"the host needs a number from the device", "the result's size depends on the data"} < causes
    assert any("the profiler's own" in each for each in causes)


def test_stopping_waits_for_the_device_as_the_profilers_own_call(profiles):
    assert profiles.seen("is_idle") == {"before": False, "after": True}
    waits = waits_of(opened(profiles.folder / "run.jsonl"))
    assert any(
        [span.name for span in each.stack[-2:]] == ["profiler", "torch.cuda.synchronize"] for each in waits
    )
    for recording in (opened(profiles.folder / "run.jsonl"), profiles.recording("training")):
        causes = [each["cause"] for each in report(recording)["overall"]["waits"]]
        assert "the profiler waits for the device as it stops" in causes


def test_a_full_queue_blocks_inside_a_launch(profiles):
    waits = [each for each in waits_of(profiles.recording("full")) if each.kind == "queue full"]
    assert waits and {each.name for each in waits} == {"cudaLaunchKernel"}


def test_only_work_from_before_the_profile_is_missing(profiles, tmp_path):
    trace = profiles.trace("toggled")
    kernels = [each for each in trace["traceEvents"] if each.get("cat") == "kernel"]
    for delay, kernel in zip((1e6, 2e6), kernels, strict=True):  # as if the worker woke a second late
        kernel["ts"] += delay
    (path := tmp_path / "late.json").write_text(json.dumps(trace))
    recording = opened(path)
    assert [each.end for each in recording.unexplained] == [recording.op(0, 0).start]


def test_streams_graphs_and_threads(profiles):
    work = profiles.events("streams", "kernel", "gpu_memcpy")
    calls = {
        each["args"]["correlation"]: each
        for each in profiles.events("streams", "cuda_runtime", "cuda_driver")
    }
    launch = {each["name"]: calls[each["args"]["correlation"]] for each in work}
    stream = {each["name"]: each["args"]["stream"] for each in work}
    assert all(launch[each["name"]]["ts"] <= each["ts"] for each in work)
    assert launch["sin"] is launch["cos"] and launch["sin"]["name"] == "cudaGraphLaunch"
    assert stream["neg"] == stream["sin"] == stream["abs"] != stream["exp"]
    assert launch["neg"]["tid"] == launch["exp"]["tid"] != launch["abs"]["tid"]
    assert launch["Memcpy HtoD (Pinned -> Device)"]["name"] == "cudaMemcpyAsync"
    assert "cudaStreamWaitEvent" in {each["name"] for each in calls.values()}
    assert [each.name for each in waits_of(profiles.recording("streams"))] == ["cudaDeviceSynchronize"]


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_a_triton_kernel_has_its_name_and_grid(profiles):
    (kernel,) = profiles.events("triton", "kernel")
    assert (kernel["name"], kernel["args"]["grid"]) == ("fill", [4, 1, 1])
    assert profiles.names("triton", "cuda_driver", "cpu_op") == ["cuLaunchKernelEx"]


def test_a_schedule_saves_each_cycle_and_can_add_them_up(profiles):
    steps = []
    for path in (profiles.folder / "board").glob("*.pt.trace.json.gz"):
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        assert [each["name"] for each in events if each.get("cat") == "kernel"] == ["neg", "neg"]
        steps.append([each["name"] for each in events if each.get("cat") == "user_annotation"])
        assert opened(path).info.device == "cpu"
    assert sorted(steps) == [["ProfilerStep#2", "ProfilerStep#3"], ["ProfilerStep#6", "ProfilerStep#7"]]
    assert profiles.seen("schedule")["rows"]["neg"]["count"] == 4


def test_the_older_profiler_and_autocast(profiles):
    seen = profiles.seen("older")
    assert seen["rows"]["aten::linear"]["count"] == 1 and seen["rows"]["aten::linear"]["device"] > 0
    assert profiles.names("older", "kernel") == ["_to_copy", "mm"]


def test_all_that_shows_the_file_says_that_it_is_not_from_a_gpu(profiles, tmp_path):
    trace, path = profiles.trace("training"), profiles.folder / "training.json"
    assert trace["streamscope"] == NOT_FROM_A_GPU and trace["note"] == 'a "quoted" word'
    assert trace["folder"] == r"C:\data"
    assert NOT_FROM_A_GPU in " ".join(streamscope("report", path).stdout.split())
    for name in ("out.svg", "out.json"):
        assert streamscope("export", path, "-o", tmp_path / name).returncode == 0
        assert "CUDA modelled on a CPU" in (tmp_path / name).read_text().replace("\xa0", " ")
