"""What the screen says of times that come from events: which are upper bounds, or of many kernels."""

import random
from dataclasses import replace

import pytest

pytest.importorskip("textual")

from timing import answer, chat_for

from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.common.switches import Switches
from streamscope.llama.loading.presets import PRESETS
from streamscope.llama.trace import describe_run
from streamscope.visualizer.export.chrome import chrome_trace
from streamscope.visualizer.pages import screen
from streamscope.visualizer.scene import PAGES
from support import stand_in_gpu
from support.recordings import recorded
from support.screens import after_keys, paused, text_of


def recording_of(launch):
    config = replace(PRESETS[DEFAULT_MODEL], n_layers=3, vocab_size=512)
    with (
        stand_in_gpu.on_a_stand_in(config, lambda _: 1000) as model,
        recorded(model.device, time_every=64) as recording,
    ):
        model.device.tracer.emit(describe_run("stand-in", model.device, model, None))
        answer(chat_for(model, Switches(launch=launch), 8))
    return recording


def shown(recording, keys):
    return after_keys(keys, paused(recording), size=(200, 50))


def test_intervals_on_an_empty_queue_are_marked_on_every_page():
    recording, in_token_3 = recording_of("eager"), "right right " + "full_stop " * 9
    stream = shown(recording, in_token_3)
    assert [("≤" in line) for line in stream.splitlines() if "% busy" in line] == [True]
    assert any("✓" in line and "≤" in line for line in stream.splitlines())
    assert "includes the launch" in shown(recording, in_token_3 + "i")
    profile = shown(recording, in_token_3 + "p")
    assert ("Time in each kernel, at most" in profile, "mean of tokens 2 to 3" in profile) == (True, True)
    assert "includes_its_launch" in "".join(chrome_trace(recording))


def test_a_token_that_was_timed_as_one_says_so():
    recording, in_token_6 = recording_of("graph"), "right " * 5 + "full_stop " * 2
    assert "token 6, not timed by kernel" in shown(recording, in_token_6)
    assert "Candidates are kept only" in shown(recording, in_token_6)
    assert "not timed by kernel" not in shown(recording, "right right")
    inspected = shown(recording, in_token_6 + "i")
    assert ("40 kernels, timed as one" in inspected, "would slow a GPU down" in inspected) == (True, True)


@pytest.mark.parametrize("launch", ["eager", "graph"])
def test_every_page_can_be_drawn_at_any_instant(launch):
    scene, chance = paused(recording_of(launch)), random.Random(0)
    for _ in range(60):
        scene.playback.seek(chance.randint(*scene.playback.bounds))
        scene.page, (width, height) = chance.choice(PAGES), chance.choice([(80, 24), (200, 50)])
        assert [len(line) for line in text_of(screen.draw(scene, width, height))] == [width] * height
