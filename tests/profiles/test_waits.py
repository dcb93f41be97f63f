"""Which calls are waits, what each was for, and what a profile is said not to show."""

import random
import re

import pytest

from streamscope.analysis.overall import overall
from streamscope.analysis.report_text import full_report
from streamscope.analysis.waits import Wait, longest_first
from support.profiles import FORMS, Profile, training


def waits_of(recording):
    return [Wait(recording, span) for span in longest_first(recording)]


def after_a_long_kernel():
    profile = Profile()
    profile.launch(0, 10, 5_000)
    return profile


@pytest.mark.parametrize(
    ("name", "kind", "n_bytes", "call", "moved", "expected"),
    [
        (
            "cudaMemcpyAsync",
            "DtoH (Device -> Pageable)",
            704,
            (20, 5_020),
            (5_000, 5_002),
            ("pageable copy", 4_980, 2, 18),
        ),
        ("cudaMemcpyAsync", "DtoH (Device -> Pinned)", 704, (20, 30), (5_000, 5_002), None),
        ("cudaMemcpyAsync", "DtoH (Device -> Pinned)", 704, (6_000, 9_000), (8_990, 8_992), None),
        ("cudaMemcpyAsync", "HtoD (Pageable -> Device)", 8, (6_000, 6_020), (6_010, 6_012), None),
        (
            "cudaMemcpyAsync",
            "HtoD (Pageable -> Device)",
            1 << 24,
            (6_000, 8_000),
            (6_200, 8_100),
            ("pageable copy", 0, 1_800, 200),
        ),
        ("cudaMemcpyAsync", "DtoD (Device -> Device)", 704, (20, 5_020), (5_000, 5_002), None),
        (
            "cudaMemcpy",
            "DtoH (Device -> Pinned)",
            704,
            (20, 5_020),
            (5_000, 5_002),
            ("blocking copy", 4_980, 2, 18),
        ),
        ("cudaMemcpy", "DtoD (Device -> Device)", 704, (20, 30), (5_000, 5_002), None),
        (
            "hipMemcpyWithStream",
            "DtoH (Device -> Host)",
            256,
            (20, 5_020),
            (5_000, 5_002),
            ("blocking copy", 4_980, 2, 18),
        ),
        (
            "hipMemcpyAsync",
            "DtoH (Device -> Host)",
            256,
            (20, 5_020),
            (5_000, 5_002),
            ("pageable copy", 4_980, 2, 18),
        ),
        ("hipMemcpyAsync", "DtoH (Device -> Host)", 256, (20, 30), (5_000, 5_002), None),
    ],
)
def test_a_copy_is_a_wait_if_it_blocked(tmp_path, name, kind, n_bytes, call, moved, expected):
    profile = after_a_long_kernel()
    profile.copy(call, moved, kind, n_bytes, name)
    found = [
        (wait.span.kind, *(time // 1000 for time in wait.split))
        for wait in waits_of(profile.opened(tmp_path))
    ]
    assert found == ([expected] if expected else [])


def test_a_slow_call_that_waited_for_nothing_is_no_wait(tmp_path):
    profile = Profile()
    profile.call("cudaDeviceGetStreamPriorityRange", 0, 30e6)
    profile.launch(30e6, 30e6 + 10, 30e6 + 500)
    profile.call("cudaFree", 30e6 + 20, 36e6)  # the kernel ends long before it does
    profile.launch(36e6, 39e6 - 3, 39e6 + 1, cost=3e6)
    figures = profile.report(tmp_path)
    assert figures["overall"]["waits"] == []
    slow = [(each["call"], each["time_ns"] // 10**9) for each in figures["overall"]["slow_calls"]]
    assert slow == [("cudaDeviceGetStreamPriorityRange", 30), ("cudaFree", 5), ("cudaLaunchKernel", 3)]
    assert figures["verdict"].startswith("Slow calls limit this run")


@pytest.mark.parametrize("form", ["torch", "nsight"])
def test_loading_code_explains_a_slow_launch(tmp_path, form):
    profile = Profile()
    profile.launch(0, 18_010, 18_020, cost=18_000)
    profile.add("overhead", "Runtime Triggered Module Loading", 10, 4_010)
    profile.add("overhead", "Runtime Triggered Module Loading", 4_100, 15_100)
    profile.add("overhead", "Lazy Function Loading", 5_000, 5_100)  # inside that
    profile.add("overhead", "Lazy Function Loading", 16_000, 16_200)
    profile.add("overhead", "Buffer Flush", 17_000, 17_500)
    profile.thread = 101
    profile.call("cudaMalloc", 5, 17_000)
    figures = profile.report(tmp_path, form)
    slow = [(each["call"], each["loading_ns"]) for each in figures["overall"]["slow_calls"]]
    assert slow == [("cudaLaunchKernel", 15_200_000), ("cudaMalloc", 0)]
    assert figures["verdict"].startswith("Loading code limits") and "15.2 ms" in figures["verdict"]
    assert "cudaLaunchKernel: 15.2 ms of it loading code" in full_report(figures)


def test_a_report_gives_one_share_for_how_busy_the_device_is(tmp_path):
    profile = Profile()
    profile.launch(0, 8_000, 20_000)
    summary = full_report(profile.report(tmp_path)).partition("No wait")[0]
    assert re.findall(r"\d+%", summary) == ["60%", "40%"]  # the second is for work that is not in the file


@pytest.mark.parametrize(("form", "thread"), [("nsight", 100), ("torch", 100), ("torch", 0)])
def test_a_full_queue_holds_up_only_its_own_thread(tmp_path, form, thread):
    profile = after_a_long_kernel()
    profile.launch(1_000, 6_000, 6_010, cost=4_005)
    profile.thread = 101
    profile.launch(500, 7_000, 7_010, stream=8, cost=6_000)
    if thread:  # the call that is held up need not be the shortest
        profile.thread = 102
        profile.launch(1_001, 7_000, 7_010, stream=9, cost=4_003)
    profile.process, profile.thread = 100 if thread else -1, thread
    profile.add("overhead", "Command Buffer Full", 1_002, 5_003)
    full = [wait for wait in waits_of(profile.opened(tmp_path, form)) if wait.span.kind == "queue full"]
    assert [wait.duration for wait in full] == [4_005_000]


@pytest.mark.parametrize("has_operator", [True, False])
def test_item_waits_in_the_synchronize_after_its_copy_to_pinned_memory(tmp_path, has_operator):
    profile = after_a_long_kernel()
    if has_operator:
        profile.add("cpu_op", "aten::item", 15, 5_020)
    profile.copy((20, 30), (5_000, 5_002), "DtoH (Device -> Pinned)")
    profile.call("cudaStreamSynchronize", 32, 5_010)
    figures = profile.report(tmp_path)
    (wait,) = figures["overall"]["waits"]
    assert (wait["call"], wait["moving_ns"]) == ("cudaStreamSynchronize", 2_000)
    assert wait["longest"]["for"] == "4 B to pinned memory, behind 1 operation on stream 7"
    assert "number" in wait["cause"] and "pageable" not in str(figures)


def on_an_intel_gpu(copy_returns):
    profile = Profile()
    profile.add("xpu_runtime", "urEnqueueKernelLaunch", 0, 5, correlation=1)
    profile.add("kernel", "gemm", 10, 5_000, correlation=1, device=0, **{"sycl queue": 64})
    profile.add("xpu_runtime", "urEnqueueUSMMemcpy", 20, copy_returns, correlation=2)
    copy = {"correlation": 2, "device": 0, "bytes": 64, "sycl queue": 64}
    profile.add("gpu_memcpy", "Memcpy D2M (DEVICE -> MEMORY)", 5_000, 5_002, **copy)
    return profile


@pytest.mark.parametrize(
    ("category", "name"),
    [
        ("xpu_runtime", "urEventWait"),
        ("xpu_runtime", "urQueueFinish"),
        ("xpu_driver", "zeCommandListHostSynchronize"),
        ("xpu_sync", "zeFenceHostSynchronize"),
        ("privateuse1_runtime", "aclrtSynchronizeDevice"),
        ("mtia_runtime", "mtiaStreamSynchronize"),
    ],
)
def test_the_waits_of_other_runtimes_are_found_once(tmp_path, category, name):
    profile = on_an_intel_gpu(30)
    profile.add("xpu_runtime", "urEnqueueEventsWait", 31, 32, correlation=3)  # only the stream waits
    profile.add("xpu_driver", "zeEventHostSynchronize", 42, 5_008, correlation=4)
    profile.process = -1 if category == "xpu_sync" else 100
    profile.add(category, name, 40, 5_010, correlation=4)
    figures = profile.report(tmp_path)["overall"]
    assert [(each["call"], each["time_ns"], each["longest"]["for"]) for each in figures["waits"]] == [
        (name, 4_970_000, "64 B to pageable memory, behind 1 operation on stream 64")
    ]
    assert figures["without_launch"] == 0
    assert all(note.startswith("For 1 wait,") for note in figures["notes"])


@pytest.mark.parametrize(("copy_returns", "expected"), [(30, []), (5_010, ["urEnqueueUSMMemcpy"])])
def test_on_an_intel_gpu_a_copy_waits_only_if_the_times_say_so(tmp_path, copy_returns, expected):
    figures = on_an_intel_gpu(copy_returns).report(tmp_path)
    assert ([each["call"] for each in figures["overall"]["waits"]], figures["run"]["device"]) == (
        expected,
        "xpu",
    )
    assert "the host may have waited" in figures["overall"]["notes"][0]


def test_the_sentence_agrees_with_the_tables(tmp_path):
    profile = Profile()
    profile.add("user_annotation", "ProfilerStep#1", 0, 10_000)
    profile.add("cpu_op", "aten::ones", 0, 8_000)
    profile.add("cpu_op", "aten::empty", 1, 7_999)
    profile.launch(9_900, 9_910, 30_000)
    profile.call("cudaDeviceSynchronize", 10_100, 30_010)
    figures = profile.report(tmp_path)
    assert (
        "idle 33% of the time, most of all during aten::ones" in figures["verdict"]
    )  # until its work is done
    assert next(iter(figures["total"]["host"]["calls_ns"])) == "aten::ones"
    assert (
        figures["steps"][1]["queue"]["launches"],
        figures["steps"][1]["host"]["phases_ns"]["enqueue"],
    ) == (0, 0)


def test_freeing_memory_while_the_device_works_is_a_wait(tmp_path):
    profile = after_a_long_kernel()
    profile.call("cudaFree", 20, 5_100)
    (wait,) = waits_of(profile.opened(tmp_path))
    assert (wait.span.kind, wait.span.is_inferred, wait.split.queue) == ("implicit wait", True, 4_980_000)
    assert wait.meanwhile == {"gemm": 4_980_000}


@pytest.mark.parametrize(
    ("n_queued", "is_reported", "expected"), [(900, False, [True]), (50, False, []), (50, True, [False])]
)
@pytest.mark.parametrize("form", ["torch", "nsight"])
def test_a_slow_launch_is_a_wait_only_if_the_queue_was_full(tmp_path, form, n_queued, is_reported, expected):
    profile = after_a_long_kernel()
    for i in range(n_queued):
        profile.launch(6 + i, 5_000 + 10 * i, 5_010 + 10 * i, cost=1)
    profile.launch(1_000, 20_000, 20_010, cost=4_005)
    if is_reported:
        profile.add("overhead", "Command Buffer Full", 1_002, 5_003)
    waits = waits_of(profile.opened(tmp_path, form))
    assert [wait.span.is_inferred for wait in waits] == expected
    assert all(wait.target() == "room in the queue" for wait in waits)


@pytest.mark.parametrize("n_blocking", [9, 10])
def test_launches_block_only_if_all_do(tmp_path, n_blocking):
    profile = Profile()
    for i in range(10):
        profile.launch(100 * i, 100 * i + 5, 100 * i + 50, cost=55 if i < n_blocking else 6)
    figures = profile.report(tmp_path)
    assert sum(each["count"] for each in figures["overall"]["waits"]) == (10 if n_blocking == 10 else 0)
    assert ("CUDA_LAUNCH_BLOCKING" in figures["verdict"]) == (n_blocking == 10)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_wait_finds_its_stream_or_event_and_says_if_it_had_to_infer_it(tmp_path, is_named):
    profile = Profile()
    profile.launch(0, 10, 900, "other", stream=7)
    profile.launch(10, 20, 100, "first", stream=20)
    record = profile.call("cudaEventRecord", 20, 22)
    profile.launch(30, 100, 300, "second", stream=20)
    on_event, on_stream = (
        profile.call("cudaEventSynchronize", 40, 103),
        profile.call("cudaStreamSynchronize", 110, 304),
    )
    profile.call("cudaDeviceSynchronize", 310, 905)
    if is_named:
        profile.target(on_event, event=(20, record))
        profile.target(on_stream, 20)
    recording = profile.opened(tmp_path)
    found = [(wait.last.info.name, wait.span.is_inferred) for wait in waits_of(recording)]
    assert found == [("other", False), ("second", not is_named), ("first", not is_named)]
    assert any("inferred" in note for note in recording.notes) != is_named


@pytest.mark.parametrize("call", ["cudaStreamSynchronize", "cudaEventSynchronize"])
def test_a_late_device_clock_does_not_hide_what_a_wait_was_for(tmp_path, call):
    profile = after_a_long_kernel()
    profile.call(call, 20, 4_980)
    recording = profile.opened(tmp_path)
    assert (waits_of(recording)[0].target(), recording.clock_error) == ("1 operation on stream 7", 20_000)


@pytest.mark.parametrize(
    ("name", "end"), [("cudaMemcpyAsync", 5_010), ("cudaLaunchKernel", 5_200), ("cudaFree", 12_000)]
)
def test_a_call_that_lasts_until_the_device_is_done_is_inferred_to_wait(tmp_path, name, end):
    profile = after_a_long_kernel()
    profile.call(name, 20, end)
    assert [(wait.span.is_inferred, wait.split.queue) for wait in waits_of(profile.opened(tmp_path))] == [
        (True, 4_980_000)
    ]


def test_copies_ahead_of_the_awaited_one_are_part_of_the_queue(tmp_path):
    profile = Profile()
    profile.copy((0, 5), (10, 4_000), "HtoD (Pinned -> Device)", 1 << 27)
    profile.copy((10, 4_010), (4_000, 4_002))
    (wait,) = waits_of(profile.opened(tmp_path))
    assert (wait.split, wait.meanwhile) == (
        (3_990_000, 2_000, 8_000),
        {"copy from pinned host memory": 3_990_000},
    )


def test_a_call_whose_times_were_lost_is_left_out(tmp_path):
    profile = after_a_long_kernel()
    profile.add("cuda_runtime", "cudaLaunchKernel", 0, 0, correlation=5, lost=True)
    recording = profile.opened(tmp_path)
    assert (recording.horizon, recording.notes) == (
        5_000_001,
        ["Left out, since the profiler lost their times: 1 call."],
    )


def test_with_no_calls_in_the_file_the_host_is_not_blamed(tmp_path):
    profile = Profile()
    profile.work(1, 0, 10)
    profile.work(2, 5_000, 5_010)
    assert profile.report(tmp_path)["verdict"].startswith("The file has no launches")
    assert "cannot show whether the host waited" in profile.opened(tmp_path).notes[1]


def test_one_stream_waits_for_another(tmp_path):
    profile = Profile()
    profile.launch(0, 10, 500, stream=20)
    record = profile.call("cudaEventRecord", 10, 12)
    profile.target(profile.call("cudaStreamWaitEvent", 20, 22), 24, event=(20, record))
    profile.launch(30, 501, 600, stream=24)
    figures = profile.report(tmp_path)["overall"]
    assert (figures["stream_waits"], figures["waits"]) == (
        [{"stream": "stream 24", "for": "stream 20", "count": 1}],
        [],
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_graphs_nodes_are_queued_by_its_one_launch(tmp_path, form):
    profile = Profile()
    launch = profile.call("cudaGraphLaunch", 0, 40)
    for i in range(30):
        profile.work(launch, 50 + 10 * i, 60 + 10 * i, stream=7 + i % 2)
    figures = profile.report(tmp_path, form)
    assert (figures["overall"]["max_queued"], figures["total"]["queue"]["launches"]) == (30, 1)
    assert figures["total"]["queue"]["mean_launch_ns"] == 40_000


def test_a_graph_that_was_timed_as_one_is_work_but_no_kernel(tmp_path):
    profile = Profile()
    profile.work(profile.call("cudaGraphLaunch", 0, 40), 50, 950, category="graph")
    figures = profile.report(tmp_path, "nsight")["overall"]
    assert (figures["kernels"], figures["busy_ns"]) == (0, 900_000)
    assert "--cuda-graph-trace=node" in figures["notes"][0]


def test_work_with_no_launch_is_waited_for_but_has_no_invented_launch(tmp_path):
    profile = Profile()
    for i in range(5):
        profile.work(1 + i, 100 * i, 100 * i + 100)
    profile.call("cudaDeviceSynchronize", 50, 505)
    profile.launch(510, 520, 530)
    recording = profile.opened(tmp_path)
    assert [recording.launch_time(op) for op in recording.ops_enqueued()] == [*[None] * 5, 510_000]
    assert waits_of(recording)[0].target() == "5 operations on stream 7"
    figures = profile.report(tmp_path)
    assert (figures["overall"]["without_launch"], figures["overall"]["max_queued"]) == (5, 1)
    assert figures["total"]["queue"]["max_delay_ns"] == 10_000
    assert "No launch is in the file for 5 operations" in recording.notes[0]


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_wait_for_work_outside_the_file_is_not_called_idleness(tmp_path, is_copy):
    profile = Profile()
    if is_copy:
        profile.copy((0, 463_020), (463_000, 463_004), "DtoH (Device -> Host)", 256, "hipMemcpyWithStream")
    else:
        profile.call("cudaDeviceSynchronize", 0, 463_000)
    profile.launch(463_100, 463_110, 464_000)
    figures = profile.report(tmp_path)
    (wait,) = figures["overall"]["waits"]
    assert wait["not_in_file_ns"] == wait["queue_ns"] == 463_000_000
    assert any("not in the file" in note for note in figures["overall"]["notes"])
    assert figures["verdict"].startswith("The device limits") and "not in the file" in figures["verdict"]


def test_clocks_that_disagree_are_named_and_no_time_is_moved(tmp_path):
    profile = Profile()
    profile.launch(100, 60, 80)
    profile.launch(200, 210, 220)
    profile.work(profile.call("cudaLaunchKernel", 300, 305), 0, 0, lost=True)
    recording = profile.opened(tmp_path)
    first, _ = recording.ops_enqueued()
    assert (first.start, recording.launch_time(first), recording.clock_error) == (0, 40_000, 40_000)
    assert "lost their times: 1 operation" in recording.notes[0]
    assert "clocks disagree by 40.0 µs" in recording.notes[1]
    assert recording.horizon < 300_000


def test_two_processes_may_use_the_same_correlation(tmp_path):
    profile = Profile()
    for device, end in enumerate([500, 900]):
        profile.process = profile.thread = 100 + device
        profile.device = device
        profile.work(profile.call("cudaLaunchKernel", 10 * device, 10 * device + 5, correlation=1), 20, end)
        profile.call("cudaStreamSynchronize", 30, end + 2, correlation=2)
    recording = profile.opened(tmp_path, "nsight")
    assert [(op.enqueued, recording.tracks[op.stream].title) for op in recording.ops_enqueued()] == [
        (0, "GPU 0 stream 7"),
        (10_000, "GPU 1 stream 7"),
    ]
    assert [wait.target() for wait in waits_of(recording)] == [
        f"1 operation on GPU {n} stream 7" for n in (1, 0)
    ]
    assert overall(recording)["devices_busy_ns"] == {"GPU 0": 480_000, "GPU 1": 880_000}


@pytest.mark.parametrize("seed", range(20))
def test_busy_and_most_queued_agree_with_counting_each_microsecond(tmp_path, seed):
    """With kernels that overlap on one stream, take no time, lack a launch, or overtake another's launch."""
    chance, profile, ops = random.Random(seed), Profile(), []
    for i in range(40):
        launch = chance.randrange(1, 300) if i % 5 else None
        start = (launch or chance.randrange(1, 300)) + chance.choice([0, 1, 5, 60])
        end, profile.thread = start + chance.choice([0, 1, 3, 30]), 100 + i
        correlation = profile.call("cudaLaunchKernel", launch, launch + 1) if launch else 1
        profile.work(correlation, start, end, stream=chance.choice([7, 8]))
        ops.append((launch, start, end))
    figures = profile.report(tmp_path, "torch 2021")
    busy = sum(any(start <= time < end for _, start, end in ops) for time in range(400))
    queued = max(
        sum(bool(launch) and launch <= time <= start for launch, start, _ in ops) for time in range(400)
    )
    assert (figures["overall"]["busy_ns"], figures["overall"]["max_queued"]) == (1000 * busy, queued)
    assert sum(step["device"]["busy_ns"] for step in figures["steps"]) == 1000 * busy
    kernels = [kernel for step in figures["steps"] for kernel in step["device"]["kernels"]]
    assert sum(kernel["time_ns"] for kernel in kernels) == 1000 * sum(end - start for _, start, end in ops)


def test_the_call_stack_nests_all_kinds_even_where_they_cross(tmp_path):
    profile = after_a_long_kernel()
    profile.add("python_function", "main.py(1): <module>", 0, 9_000)
    profile.add("python_function", "torch/autograd/profiler.py(7): __enter__", 10, 16)
    profile.add("user_annotation", "read", 15, 6_001)
    profile.add("python_function", "<built-in method item of Tensor object at 0x7f00>", 18, 5_030)
    profile.add("cpu_op", "aten::item", 20, 5_019)  # rounded to before its call's end
    profile.call("cudaStreamSynchronize", 20, 5_010)
    profile.add("python_function", "torch/autograd/profiler.py(9): __exit__", 6_000, 6_005)
    (wait,) = waits_of(profile.opened(tmp_path))
    names = ["<module>", "read", "Tensor.item", "aten::item", "cudaStreamSynchronize"]
    assert [span.name for span in wait.span.stack] == names
    assert (wait.duration, wait.where, wait.caller) == (4_990_000, "main.py:1", "aten::item in main.py:1")


def test_a_stack_too_deep_to_keep_still_has_its_wait(tmp_path):
    profile = after_a_long_kernel()
    for depth in range(2_000):
        profile.add("python_function", "fib.py(1): fib", 10 + depth / 1000, 6_000 - depth / 1000)
    profile.call("cudaDeviceSynchronize", 20, 5_010)
    assert [wait.where for wait in waits_of(profile.opened(tmp_path))] == ["fib.py:1"]


def launch_bound():
    profile = Profile()
    for t in range(0, 10_000, 100):
        profile.launch(t, t + 8, t + 20)
    return profile


def loading_data():
    profile = Profile()
    for t in (0, 50_000):
        profile.add("user_annotation", f"ProfilerStep#{t}", t, t + 50_000)
        profile.add("cpu_op", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", t, t + 39_000)
        profile.launch(t + 40_000, t + 40_010, t + 50_000)
    return profile


def preparing_and_then_waiting():
    profile = Profile()
    profile.add("user_annotation", "ProfilerStep#1", 0, 100_000)
    profile.add("python_function", "images.py(3): normalize", 0, 60_000)
    profile.launch(60_000, 60_010, 99_000)
    profile.copy((60_020, 99_010), (99_000, 99_002))
    return profile


def taking_turns():
    profile = Profile()
    for t in range(0, 10_000, 1_000):
        profile.launch(t, t + 10, t + 500)
        profile.add("cpu_op", "aten::nonzero", t + 15, t + 510)
        profile.call("cudaStreamSynchronize", t + 20, t + 505)
    return profile


@pytest.mark.parametrize(
    ("profile", "limit", "remedy"),
    [
        (training, "The device limits this run: it is busy 81%", "keep that number on the device"),
        (launch_bound, "Launching limits this run: the host spends 100 µs on a launch", "a CUDA graph"),
        (loading_data, "The host's other work limits this run: the device is idle 80%", "num_workers"),
        (preparing_and_then_waiting, "The host's other work limits this run", "during normalize"),
        (taking_turns, "Waiting limits this run: the host spends 485 µs a step in", "torch.where"),
    ],
)
def test_one_sentence_says_what_limits_the_run_and_what_would_help(tmp_path, profile, limit, remedy):
    verdict = profile().report(tmp_path)["verdict"]
    assert verdict.startswith(limit) and remedy in verdict
