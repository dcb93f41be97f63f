"""The comparison gives a ratio only where the two runs differ by more than their own steps do."""

import random
import re

import pytest

pytest.importorskip("textual")

from streamscope.visualizer.bundled import bundled_path
from streamscope.visualizer.pages import screen
from streamscope.visualizer.views.figures import exceeds_spread
from support.recordings import opened
from support.screens import paused, text_of


def ratios(first, second, offset=None):
    scene = paused(opened(bundled_path(first)))
    scene.other, scene.page, scene.compared_step = paused(opened(bundled_path(second))), "compare", offset
    figures = "\n".join(text_of(screen.draw(scene, 80, 34))).partition("B/A")[2]
    return {line[2:13].strip(): line[31:39].strip() for line in figures.splitlines()}


def test_only_what_the_switch_changed_has_a_ratio():
    shown = ratios("default", "blocking")
    assert re.fullmatch(r"[\d.]+×", shown["in decode"]) and shown["launches"] == "same"
    assert {shown["tokens/s"], shown["GB/s"]} <= {"noise", "?"}
    assert re.fullmatch(r"0\.[01]\d×", ratios("default", "launch-bound")["tokens/s"])


def test_the_step_that_empties_the_queue_hides_no_difference():
    assert re.fullmatch(r"0\.\d\d×", ratios("default", "ahead")["idle"])


def test_a_prompt_is_timed_once_and_so_has_no_spread():
    assert ratios("default", "blocking", offset=0)["tokens/s"] == "?"


@pytest.mark.parametrize("n_steps", [1, 2, 4, 8, 16])
def test_equal_runs_never_differ_and_unequal_ones_do(n_steps):
    rng = random.Random(n_steps)

    def run(time, spread):
        return [time * rng.uniform(1 - spread, 1 + spread) for _ in range(n_steps)]

    for _ in range(200):
        assert not exceeds_spread(run(10, 0.2), run(10, 0.2))
        assert exceeds_spread(run(10, 0.1), run(20, 0.1)) is (None if n_steps < 4 else True)
        assert exceeds_spread(run(10.5, 0.01), run(10, 0.01)) is (None if n_steps < 16 else True)
