"""The screen and the commands, on a profile."""

import json
import random
import re
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise

import pytest

from streamscope.analysis.files import read_gradually
from streamscope.cli.main import main
from streamscope.tracing.recording import Recording
from streamscope.visualizer import show
from streamscope.visualizer.pages import screen
from streamscope.visualizer.scene import PAGES, Scene
from support.profiles import Profile, training
from support.screens import after_keys, click_on, drive, paused, shown, text_of


@pytest.fixture
def trace(tmp_path):
    return training().save(tmp_path / "trace.json")


def words(text):
    return " ".join(text.replace("│", " ").split())


@pytest.mark.parametrize("size", [(80, 24), (130, 36)])
def test_a_key_goes_to_the_first_wait_and_the_screen_says_why(trace, size):
    text = words(after_keys("j", paused(trace), size=size))
    assert "cudaMemcpyAsync blocks for 7.0 ms to move 4 B in 2.0 µs: the host needs a number" in text
    assert "It is behind 9 operations" in text and "▶ 7.0 ms no gain cudaMemcpyAsync" in text
    assert "train_step train.py:12" in text and "token" not in text


def test_the_keys_go_round_the_waits_and_zoom_in_on_a_short_one(trace):
    scene = paused(trace)
    text = words(after_keys("j k 5", scene))
    assert "cudaStreamSynchronize: 5.0 µs" in text and "nothing: the queue was empty (inferred" in text
    assert scene.viewport.window() == (28_110_000, 28_135_000)


def test_a_click_on_a_wait_goes_there(trace):
    async def script(pilot):
        await click_on(pilot, "5.0 µs")
        return pilot.app.scene.playback.moment.wait.name

    assert drive(script, paused(trace), size=(130, 36)) == "cudaStreamSynchronize"


def test_the_queue_drains_while_the_host_waits(trace):
    scene, depths = paused(trace), []
    scene.playback.is_paused = False
    while (moment := scene.playback.moment).step.number == 1:
        depths += [moment.depth] * bool(moment.wait)
        scene.playback.advance(1 / 30)
    assert depths == sorted(depths, reverse=True)
    assert len(set(depths)) > 15


def test_it_opens_where_the_device_is_at_work_also_when_the_screen_reads_the_file(tmp_path):
    profile = training()
    profile.call("cudaGetDeviceCount", -30e6, -1e6)
    profile.launch(-1e6, -1e6 + 10, -1e6 + 20)
    scene = Scene(Recording(), name="cold")
    scene.playback.is_paused = True
    scene.loading = read_gradually(profile.save(tmp_path / "cold"), scene.recording)

    async def script(pilot):
        assert "Reading cold" in "".join(text_of(screen.draw(scene, 80, 24))) or not scene.loading
        while scene.loading:
            await pilot.pause(0.05)
        return shown(pilot)

    assert "ProfilerStep#6" in drive(script, scene)
    assert scene.playback.time == 30_010_100_000


def test_every_thread_and_stream_has_a_lane_on_some_page(tmp_path):
    profile = Profile()
    for n in range(20):
        profile.thread, profile.device = 500 + n, n % 2
        profile.launch(10 * n, 10 * n + 8, 500, stream=30 + n)
    scene = paused(profile.opened(tmp_path))
    text = after_keys("", scene)
    assert f"l: {40 - len(re.findall(r'^. (thread|GPU)', text, re.MULTILINE))} more lanes" in text
    text = "".join(after_keys("l", scene) for _ in range(3))
    assert all(f"thread {500 + n} " in text and f"GPU {n % 2} stream {30 + n} " in text for n in range(20))
    assert "Call stack" in after_keys("l", scene)


def test_inspect_gives_the_caller_and_the_whole_name(trace):
    text = words(after_keys("2", paused(trace), size=(130, 36)))
    assert "queue delay 80.0 µs" in text and "aten::mm" in text
    assert "void cutlass::Kernel<cutlass_80_tensorop_gemm>(Params)" in text


def test_inspect_gives_no_delay_for_work_with_no_launch(tmp_path):
    profile = Profile()
    profile.work(1, 0, 100)
    text = words(after_keys("2", paused(profile.opened(tmp_path))))
    assert "queue delay not in the file" in text and "its caller is unknown" in text


def test_the_profile_page_shows_what_ran_during_the_wait(trace):
    text = words(after_keys("3", paused(trace), size=(130, 36)))
    assert "mean of steps 1 to 3" in text and "What ran during cudaMemcpyAsync" in text
    assert "cutlass_80_tensorop_gemm 7.0 ms 70.0%" in text and "The device limits this run" in text


def test_compare_takes_two_steps_two_profiles_or_one_of_ours(trace, tmp_path):
    text = after_keys("4 right right", paused(trace))
    assert "A  ProfilerStep#6" in text and "B  ProfilerStep#7" in text
    for other, limit in [
        (paused(training(5).save(tmp_path / "other")), "The device"),
        (paused(), "Launching"),
    ]:
        scene = paused(trace)
        scene.other = other
        text = after_keys("4", scene, size=(130, 36))
        assert f"B: {limit} limits" in text and "a step 10.0 ms" in words(text)


def test_our_own_recordings_have_the_page_of_waits_too():
    assert "What ran meanwhile" in (text := after_keys("5", paused(), size=(130, 36))) and "matvec" in text


def test_every_page_can_be_drawn_at_any_size_and_time(trace, tmp_path):
    hostile = Profile()
    hostile.add("user_annotation", "\x1b[2J[red]\n漢字" * 30, 0, 100)
    hostile.launch(1, 10, 10, "\x1b[2J👩‍👩‍👧" * 99)
    hostile.call("cudaDeviceSynchronize", 10, 10)
    only_work = Profile()
    only_work.work(None, 0, 0)
    chance = random.Random(0)
    for scene in map(paused, [trace, hostile.opened(tmp_path), only_work.opened(tmp_path, origin=5)]):
        for _ in range(150):
            scene.page, scene.lanes_page = chance.choice(PAGES), chance.choice([0, 0, 0, 1])
            scene.playback.seek(chance.randrange(scene.playback.bounds[1] + 1))
            scene.viewport.zoom(chance.choice([0.1, 1, 8]))
            width, height = chance.randrange(60, 220), chance.randrange(18, 60)
            lines = text_of(screen.draw(scene, width, height))
            assert len(lines) == height, (scene.page, width, height)
            assert not any("\x1b" in line or "\n" in line for line in lines)


def test_export_keeps_overlapping_kernels_whole_and_joins_each_to_its_thread(tmp_path):
    profile = training(1)
    profile.launch(9_100, 9_110, 9_200, "outer")
    profile.launch(9_110, 9_120, 9_130, "inner")
    assert main(["export", str(profile.save(tmp_path / "in")), "-o", str(tmp_path / "out.json")]) == 0
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    tracks = defaultdict(list)
    for event in events:
        if event.get("cat") == "kernel":
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert all(a[1] <= b[0] for track in tracks.values() for a, b in pairwise(track))
    assert {(9_110, 9_200), (9_120, 9_130)} <= {times for track in tracks.values() for times in track}
    assert len({event["tid"] for event in events if event["ph"] == "s"}) == 2


def test_export_never_replaces_a_profile(trace, tmp_path, capsys):
    other = training(1).save(tmp_path / "other.json")
    before = trace.read_bytes(), other.read_bytes()
    assert [main(["export", str(trace), "-o", str(out)]) for out in (trace, other)] == [2, 2]
    assert "left alone" in capsys.readouterr().err
    assert (trace.read_bytes(), other.read_bytes()) == before


def test_a_picture_and_a_report_of_one_step(trace, tmp_path, capsys):
    assert "ProfilerStep#6" in show(trace, token=2).svg and "cudaMemcpyAsync" in show(trace).svg
    assert main(["export", str(trace), "-o", str(tmp_path / "a.svg"), "--step", "3"]) == 0
    assert "ProfilerStep#7" in (tmp_path / "a.svg").read_text()
    assert [main(["report", str(trace), "--step", n]) for n in "24"] == [0, 2]
    out, err = capsys.readouterr()
    assert "== Step 2: 10.0 ms" in out and "there is no step 4" in err


def test_a_profile_needs_no_torch(trace):
    code = "import sys; sys.modules.update(torch=None, triton=None); import streamscope.cli.__main__"
    text = subprocess.check_output([sys.executable, "-c", code, "replay", trace], text=True)
    assert "21.0 ms  cudaMemcpyAsync, from train.py:12, 3 times" in text
