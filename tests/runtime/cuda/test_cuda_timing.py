"""Watching must not change what is watched, and a time between two events is not taken for a kernel's."""

import importlib
import time
from dataclasses import replace

import pytest
from timing import answer, chat_for

from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report, summary
from streamscope.analysis.runs import run_of
from streamscope.analysis.steps import all_steps, step
from streamscope.common.defaults import BURST, DEFAULT_MODEL
from streamscope.common.switches import Switches
from streamscope.llama.loading.presets import PRESETS
from streamscope.llama.trace import describe_run
from streamscope.runtime.devices import open_device
from streamscope.tracing import recorder
from support import cuda_double as double
from support import stand_in_gpu
from support.checkpoints import reference_greedy
from support.devices import GPU, on
from support.generation import answered, chat_on
from support.operations import adding, filled
from support.profiles import Profile
from support.recordings import recorded

CONFIG = replace(PRESETS[DEFAULT_MODEL], n_layers=8, vocab_size=512)


def timed_by_kernel(recording):
    return [each.number + 1 for each in all_steps(recording) if each.is_timed_by_kernel]


@on("cuda-double", GPU)
@pytest.mark.parametrize(
    ("switches", "n_groups"), [({}, 1), ({"sample": "ahead"}, 1), ({"launch": "eager"}, 3)], ids=str
)
def test_only_some_tokens_are_timed_by_kernel_and_the_report_says_which(device, small, switches, n_groups):
    with recorded(device, time_every=4) as recording:
        device.tracer.emit(describe_run("small", device, None, None))
        made = answered(chat_on(device, small, max_tokens=10, **switches))
    assert made.tokens == reference_greedy(small, made.prompt.ids, 10)
    assert timed_by_kernel(recording) == [1, 2, 3, 5, 9]
    assert sum(op.info.n_kernels > 1 for op in step(recording, 6).ops) == n_groups
    with_candidates = [number for number, token in enumerate(recording.tokens, 1) if token.candidates]
    assert with_candidates == ([] if "sample" in switches else [1, 2, 3, 5, 9])
    figures = report(recording)
    assert [token["number"] for token in figures["tokens"] if token["timed_by_kernel"]] == [1, 2, 3, 5, 9]
    assert (figures["decode"]["steps"], figures["decode_by_kernel"]["steps"]) == (9, 4)
    for count in ("operations", "launches"):  # they are those that were really made
        assert len({token["queue"][count] for token in figures["tokens"][1:-1]}) == 1
    assert "4 were timed kernel by kernel" in summary(figures)
    assert [line.split()[0] for line in full_report(figures).splitlines() if "fresh" in line][3:6] == [
        "4",
        "*5",
        "6",
    ]
    assert run_of(seventh := step(recording, 6)).peers_of(seventh, 10).numbers == range(5, 8)


@on("cuda-double")
@pytest.mark.parametrize("switches", [{"sync": "every-op"}, {"launch_cost": 1}], ids=str)
def test_a_switch_that_concerns_each_launch_has_every_token_timed_so(device, small, switches):
    with recorded(device, time_every=4) as recording:
        answered(chat_on(device, small, max_tokens=5, **switches))
    assert timed_by_kernel(recording) == [1, 2, 3, 4, 5]


@on("cuda-double")
def test_a_burst_times_every_kernel_and_reads_nothing_until_the_hold(device, small, streams, monkeypatch):
    monkeypatch.setattr(recorder, "_LONGEST_QUIET_BURST_NS", 10**12)
    with recorded(device, time_every=64) as recording:
        tokens = iter(chat_on(device, small, max_tokens=BURST + 2).ask("Hi"))
        next(tokens)
        with device.tracer.holding():
            device.tracer.is_in_burst = True
        n_graphs, n_read = double.state.n_graphs, len(recording.tracks[0].ends)
        for _ in range(BURST):
            next(tokens)
        time.sleep(0.1)  # in which the collector would report
        assert (double.state.n_graphs, len(recording.tracks[0].ends)) == (n_graphs, n_read)
        assert streams[-1].backend.n_finished() == n_read
        with device.tracer.holding():
            assert timed_by_kernel(recording) == list(range(1, BURST + 2))
            assert len(recording.tracks[0].ends) == len(recording.tracks[0].ops)


@on("cuda-double")
def test_how_often_can_be_asked_for(device, monkeypatch):
    monkeypatch.setenv("STREAMSCOPE_TIME_EVERY", "3")
    assert (device.time_every, open_device("cuda").time_every, open_device("cpu").time_every) == (64, 3, 1)
    for wrong in ("0", "often"):
        monkeypatch.setenv("STREAMSCOPE_TIME_EVERY", wrong)
        with pytest.raises(ValueError, match="STREAMSCOPE_TIME_EVERY must be a whole number"):
            open_device("cuda")


@pytest.mark.parametrize(("at_first", "later"), [(1.07, 1.07), (0.93, 0.93), (1, 1.07)])
def test_a_clock_that_drifts_by_percents_gives_times_within_the_stated_error(at_first, later):
    with double.cuda_double() as cuda:
        origin = time.monotonic_ns()
        cuda.clock = lambda: origin + (time.monotonic_ns() - origin) * at_first
        device = open_device("cuda")
        time.sleep(0.1)
        with recorded(device) as recording:
            stream, kernel = device.stream(), adding(device, x := filled(device, 1), x)
            stream.enqueue(kernel)
            stream.synchronize()
            changed, reading = time.monotonic_ns(), cuda.clock()
            cuda.clock = lambda: reading + (time.monotonic_ns() - changed) * later
            for _ in range(3):
                time.sleep(0.11)
                stream.enqueue(kernel)
                time.sleep(0.2)  # the double runs it only in the wait, far from its anchor
                stream.synchronize()
    wait, op = recording.spans_begun()[-1], recording.ops_enqueued()[-1]
    assert wait.begin - recording.clock_error <= op.start <= op.end <= wait.end + recording.clock_error
    assert device.clock._anchor.rate == pytest.approx(1 / later, rel=0.01)


def on_the_stand_in(kernel_ns, **switches):
    """The report, and the share of its tokens' time for which the stand-in really worked."""
    with (
        stand_in_gpu.on_a_stand_in(CONFIG, lambda launch: kernel_ns) as model,
        recorded(model.device) as recording,
    ):
        model.device.tracer.emit(describe_run("stand-in", model.device, model, None))
        answer(chat_for(model, Switches(**switches), 6))
    decode = report(recording)["decode"]
    n_kernels = sum(each["runs"] for each in decode["device"]["kernels"] if each["name"] != "copy")
    return decode, n_kernels * kernel_ns


def test_intervals_that_are_mostly_launches_give_no_device_bound_verdict(monkeypatch):
    monkeypatch.setattr(stand_in_gpu, "LAUNCH", 400_000)  # so that the intervals fill nearly all of the time
    decode, truly_busy = on_the_stand_in(2000, launch="eager")
    device = decode["device"]
    assert device["least_busy_ns"] <= 2 * truly_busy < device["busy_ns"] / 20
    assert (device["busy_is_upper_bound"], decode["verdict"].split(":")[0]) == (
        True,
        "Launching limits this run",
    )
    assert decode["queue"]["timed_with_launch"] == decode["queue"]["operations"]


def test_long_kernels_are_not_called_upper_bounds():
    decode, truly_busy = on_the_stand_in(1_000_000, launch="graph")
    assert decode["device"]["least_busy_ns"] == pytest.approx(truly_busy, rel=0.01)
    assert not decode["device"]["busy_is_upper_bound"]


def test_the_cost_of_an_event_is_measured(monkeypatch):
    monkeypatch.setattr(stand_in_gpu, "_CYCLES_PER_NS", 0.02)  # a hold that no busy machine outlasts
    with stand_in_gpu.on_a_stand_in(CONFIG, lambda launch: 0) as model:
        cost = model.device.event_cost
    assert (cost.device, cost.host >= stand_in_gpu.RECORD) == (stand_in_gpu.EVENT_ON_DEVICE, True)


@pytest.mark.parametrize(("event_ns", "holds"), [(2000, True), (40_000, False)])
def test_gpu_check_notices_intervals_that_contain_the_kernels_but_are_too_long(
    monkeypatch, tmp_path, event_ns, holds
):
    """The stand-in's true times take the place of the profiler's. Its events in a graph cost `event_ns`."""
    check = importlib.import_module("gpu_profiler")

    stretch = 1

    def profile_of(run, is_gpu):
        monkeypatch.setattr(stand_in_gpu.Graph, "ran", ran := [])
        run()
        profile = Profile()
        for kernel, start, end in ran:
            profile.work(0, *((time - ran[0].start) / 1000 * stretch for time in (start, end)), kernel)
        return profile.opened(tmp_path)

    with stand_in_gpu.on_a_stand_in(CONFIG, lambda launch: 100_000) as model:
        assert model.device.event_cost
        monkeypatch.setattr(stand_in_gpu, "EVENT_ON_DEVICE", event_ns)
        monkeypatch.setattr(check, "profile_of", profile_of)
        monkeypatch.setattr(check, "quick_model", lambda *_: model)
        setting = check.Setting("cuda", tmp_path, [DEFAULT_MODEL])
        monkeypatch.setattr(setting, "open", lambda: model.device)
        order, inside, durations, busy = (each.holds for each in check.kernel_times(setting, "graph"))
        monkeypatch.setattr(check, "_N_FOR_SPEED", 4)
        stretch = 50 if holds else 1 / 50  # far beyond what a busy machine does to either speed
        (speed,) = check.traced_speed(setting)
    assert (order, inside, durations, busy, speed.holds) == (True, True, holds, holds, holds)
