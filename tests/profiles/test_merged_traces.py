"""In a file of several processes or GPUs, nothing of one is taken for another's."""

import json
import sqlite3
from contextlib import closing

import pytest

from streamscope.analysis.callers import launch_of
from streamscope.analysis.files import read_recording
from streamscope.analysis.overall import overall
from streamscope.tracing.file import RecordingError
from support.profiles import Profile, training


def rank(number, *, device=None, first=1, host="{pid}", gpu="{device}"):
    """A kernel that starts 20 µs after its launch, and a wait that names its stream."""
    profile, t = Profile(), 7 * number
    profile.thread, profile.device = 900, number if device is None else device
    profile.add("python_function", f"rank{number}.py(1): work", t, t + 10_000)
    profile.work(
        profile.call("cudaLaunchKernel", t, t + 5, first), t + 20, t + 3_000 * (3 - number), f"k{number}"
    )
    profile.target(profile.call("cudaStreamSynchronize", t + 30, t + 3_000 * (3 - number) + 5, first + 1), 7)
    for event in profile.events:
        form = gpu if "device" in event["args"] else host
        pid = form.format(rank=number, pid=900 + number, device=profile.device)
        event["pid"] = int(pid) if pid.isdecimal() else pid
    return profile.events


def merged(tmp_path, *, order=None, **options):
    profile, is_renumbered = Profile(), options.pop("is_renumbered", False)
    for number in range(3):
        profile.events += rank(number, first=1 + 1_000 * number * is_renumbered, **options)
    if order:
        profile.events.sort(key=order)
    (tmp_path / "trace").write_text(profile.as_text())
    return read_recording(tmp_path / "trace")


def by_time(event):
    return event["begin"]


@pytest.mark.parametrize("device", [None, 0])
@pytest.mark.parametrize(
    "options",
    [
        {"host": "[rank {rank}] {pid}", "gpu": "[rank {rank}] {device}", "order": by_time},
        {"host": "77_{rank}", "gpu": "{device}_{rank}", "order": by_time},
        {"host": "{rank}", "gpu": "{rank}", "order": by_time},
        {"is_renumbered": True, "order": by_time},
        {"host": "{rank}00000{pid}", "gpu": "{rank}0000000{device}"},
        {},
    ],
    ids=["label", "suffix", "one pid", "renumbered", "offset", "joined"],
)
def test_each_rank_has_its_own_launch_and_wait(tmp_path, options, device):
    recording = merged(tmp_path, device=device, **options)
    assert [op.start - recording.launch_time(op) for op in recording.ops_enqueued()] == [20_000] * 3
    waits = [
        (each["where"], list(each["kernels_ns"]), each["inferred"]) for each in overall(recording)["waits"]
    ]
    assert waits == [(f"rank{n}.py:1", [f"k{n}"], 0) for n in range(3)]
    assert (
        len({each.title for each in recording.tracks}) == len({each.name for each in recording.threads}) == 3
    )


@pytest.mark.parametrize(
    "options",
    [{"order": by_time}, {"order": lambda event: "device" in event["args"]}, {"host": "900"}],
    ids=["sorted", "work last", "the same pid"],
)
def test_a_merged_file_that_does_not_say_whose_work_it_is_is_refused(tmp_path, options):
    with pytest.raises(RecordingError, match="was merged from several processes"):
        merged(tmp_path, **options)


def test_one_repeated_number_costs_only_those_launches(tmp_path):
    profile = training()
    profile.call("cudaLaunchKernel", 25_000, 25_005, correlation=1000)
    figures = profile.report(tmp_path)["overall"]
    assert (figures["kernels"], figures["without_launch"]) == (63, 1)
    assert "Several launches have the same number" in figures["notes"][0]


@pytest.mark.parametrize("form", ["torch", "nsight"])
def test_a_process_with_no_work_does_not_wait_for_anothers(tmp_path, form):
    profile = Profile()
    profile.launch(0, 10, 5_000)
    profile.process = profile.thread = 200
    profile.call("cudaDeviceSynchronize", 20, 5_010)
    profile.call("cudaFree", 5_020, 5_500)
    (wait,) = profile.report(tmp_path, form)["overall"]["waits"]
    assert (wait["queue_ns"], wait["kernels_ns"]) == (0, {})


def test_launches_can_block_in_one_process_only(tmp_path):
    profile = Profile()
    for device, cost in enumerate([55, 6]):
        profile.process = profile.thread = 100 + device
        profile.device = device
        for t in range(0, 1_000, 100):
            profile.launch(t, t + 5, t + 50, cost=cost)
    recording = profile.opened(tmp_path)
    assert {each.name: len(each.waits) for each in recording.threads} == {"thread 100": 10, "thread 101": 0}
    assert [launch_of(recording, op).thread for op in recording.ops(1, 0, 10)] == [1] * 10
    assert "every GPU is idle" in profile.report(tmp_path)["verdict"]


def test_two_gpus_of_a_process_can_have_the_same_stream_number(tmp_path):
    profile = Profile()
    for profile.device in (0, 1):
        profile.launch(10 * profile.device, 30, 500)
    for profile.device in (0, 1):
        begin = 40 + 10 * profile.device
        profile.thread = 100 + profile.device
        profile.target(profile.call("cudaStreamSynchronize", begin, 505), 7)
    recording = profile.opened(tmp_path)
    awaited = {each.name: each.waits[0].awaited[0].stream for each in recording.threads}
    assert awaited == {"thread 100": 0, "thread 101": 1}


def changed(profile, tmp_path, script):
    path = profile.save(tmp_path / "run", "nsight")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return read_recording(path)


@pytest.mark.parametrize(
    ("devices", "machine", "groups"),
    [
        ("(2, 0, 100), (1, 0, 101), (0, 1, 100)", "A100, H100", ["GPU 2", "GPU 1"]),
        ("(2, 0, 100), (2, 0, 101)", "H100", ["process 100", "process 101"]),
        ("(2, 0, 555)", "unnamed GPU", ["process 100", "process 101"]),
    ],
)
def test_nsight_names_a_gpu_through_the_number_that_its_process_uses(tmp_path, devices, machine, groups):
    profile = Profile()
    for profile.process in (100, 101):
        profile.launch(0, 10, 500)
    recording = changed(
        profile,
        tmp_path,
        f"""CREATE TABLE TARGET_INFO_GPU (id, name);
        INSERT INTO TARGET_INFO_GPU VALUES (0, 'T400'), (1, 'A100'), (2, 'H100');
        CREATE TABLE TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid);
        INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES {devices}""",
    )
    assert (recording.info.machine, [track.device for track in recording.tracks]) == (machine, groups)


def test_in_nsight_a_wait_for_the_device_finds_it_by_its_context(tmp_path):
    profile = Profile()
    for profile.device in (0, 1):
        profile.launch(10 * profile.device, 30, 500, f"k{profile.device}")
    wait = profile.call("cudaDeviceSynchronize", 40, 505)
    recording = changed(
        profile,
        tmp_path,
        f"""ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL ADD contextId;
        UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET contextId = deviceId + 1;
        CREATE TABLE CUPTI_ACTIVITY_KIND_SYNCHRONIZATION (globalPid, correlationId, deviceId, contextId);
        INSERT INTO CUPTI_ACTIVITY_KIND_SYNCHRONIZATION VALUES ({1 << 48 | 100 << 24}, {wait}, 0, 2)""",
    )
    assert list(overall(recording)["waits"][0]["kernels_ns"]) == ["k1"]


def test_ranks_that_disagree_on_a_gpus_name_leave_it_unnamed(tmp_path):
    trace = json.loads(training(1).as_text())
    trace["deviceProperties"].append({"id": 0, "name": "Another"})
    (tmp_path / "trace").write_text(json.dumps(trace))
    assert read_recording(tmp_path / "trace").info.machine == "unnamed GPU"
