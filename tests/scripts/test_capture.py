"""`make capture`, on a small model: the animation plays back exactly the frames that were filmed."""

import re
import runpy
from itertools import groupby
from xml.etree import ElementTree

import pytest

from support import ROOT

pytest.importorskip("textual")

from streamscope.cli.options import RunOptions
from streamscope.visualizer.export.svg import to_svg
from support.screens import text_of

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "make_capture.py"))


def shapes(elements):
    return {(each.tag, each.text, *sorted(each.items())) for each in elements}


def shown_at(root, percent):
    """As a browser reads the keyframes: the last one so far holds."""
    rules = dict(re.findall(r"@keyframes (\w+)\{(.*)\}", root.find("{*}style").text))
    for group in root.findall("{*}g"):
        keyframes = re.findall(r"([\d.]+)%\{opacity:(\d)\}", rules[group.get("style").partition(":")[2]])
        if [opacity for begin, opacity in keyframes if float(begin) <= percent][-1] == "1":
            yield from group


def test_the_animation_plays_the_frames_of_a_live_token(small):
    frames = SCRIPT["film"](RunOptions("Hi", str(small), device="cpu", ignore_eos=True), range(2, 3))
    phases = [phase for phase, _ in groupby(frame.phase for frame in frames) if phase != "other"]
    assert (phases[0], phases[-1]) == ("enqueue", "sample")
    for frame in frames:
        assert re.search("LIVE.*Timeline: token 3 ", " ".join(text_of(frame.picture)))

    root = ElementTree.fromstring(SCRIPT["animated"](frames))
    stills = [shapes(ElementTree.fromstring(to_svg(frame.picture))[1:]) for frame in frames]
    elapsed, total = 0, sum(frame.seconds for frame in frames)
    for frame, still in zip(frames, stills, strict=True):
        assert shapes(shown_at(root, 100 * (elapsed + frame.seconds / 2) / total)) == still
        elapsed += frame.seconds
    at_rest = [each for group in root.findall("{*}g") if group.get("opacity") != "0" for each in group]
    assert shapes(at_rest) in stills


def test_a_run_that_fails_gives_its_reason_and_no_capture(tmp_path):
    with pytest.raises(SystemExit, match=r"has no config\.json"):
        SCRIPT["film"](RunOptions(model=str(tmp_path), device="cpu"), range(1))


def test_the_capture_is_small_and_has_nothing_that_github_would_drop():
    path = ROOT / "docs" / "live-view.svg"
    tags = {element.tag.rpartition("}")[2] for element in ElementTree.parse(path).iter()}
    assert tags == {"svg", "style", "g", "rect", "path", "text"}
    assert path.stat().st_size < 400_000
