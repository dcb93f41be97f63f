"""The key g, the look of a prediction, each wait's worth, and the roofline."""

import json
import threading
from zipfile import ZipFile

import pytest
from msgspec.structs import replace

pytest.importorskip("textual")

from streamscope.analysis.cards import CARDS
from streamscope.analysis.gains import gains, shorter_by
from streamscope.analysis.roofline import points_of, roofs_of
from streamscope.analysis.steps import all_steps
from streamscope.analysis.waits import Wait
from streamscope.cli.main import main
from streamscope.common.units import duration
from streamscope.tracing import records as r
from streamscope.tracing.recording import Recording
from streamscope.tutorials.catalog import find_lesson
from streamscope.visualizer import scene as scene_module
from streamscope.visualizer import show
from streamscope.visualizer.bundled import bundled_path
from streamscope.visualizer.export.framing import pause_at
from streamscope.visualizer.other_cards import on_card
from streamscope.visualizer.pages import screen
from streamscope.visualizer.scene import PAGES, PENDING
from streamscope.visualizer.terminal_app import to_ascii
from support import FORMATS
from support.screens import after_keys, drive, paused, settled, shown, text_of

SHORT, NO_SHAPES = bundled_path("mystery-1"), FORMATS / "version-3-program.jsonl"


def page_of(scene, page, size=(80, 24)):
    scene.page = page
    return "\n".join(text_of(screen.draw(scene, *size)))


def test_g_goes_through_the_cards_and_back_and_keeps_the_place():
    async def script(pilot):
        seen = []
        for _ in range(len(CARDS) + 1):
            await pilot.press("g")
            await settled(pilot)
            scene = pilot.app.scene
            seen.append((scene.recording.predicted_for, scene.page, scene.playback.operation.number))
        return seen, pilot.app.scene

    pause_at(measured := paused(SHORT), 4)
    measured.page, number = "inspect", measured.playback.operation.number
    assert drive(script, measured) == ([(card, "inspect", number) for card in [*CARDS, None]], measured)


def test_a_card_named_in_the_command_is_shown_or_refused():
    async def script(pilot):
        return pilot.app.return_value or pilot.app.scene.recording.predicted_for

    good, bad = paused(SHORT), paused(NO_SHAPES)
    good.wanted_card = bad.wanted_card = "t4"
    assert drive(script, good) == "t4"
    assert "record_shapes" in str(drive(script, bad))


@pytest.mark.parametrize("page", "147")
def test_a_run_that_cannot_be_predicted_says_why(page):
    text = after_keys(f"{page} g", paused(NO_SHAPES))
    assert "no prediction for h100" in text and "record_shapes" in text and "PREDICTED" not in text


def test_every_box_of_a_prediction_looks_different_in_plain_ascii():
    pause_at(measured := paused(SHORT), 4)
    prediction = on_card(measured, "h100")
    prediction.other = on_card(paused(SHORT), "h100")
    for page in PAGES:
        text = page_of(prediction, page)
        assert "PREDICTED for h100" in text and "╭─" not in text and "+~" in to_ascii(text), page
        assert "~~" not in page_of(measured, page)
        assert measured.recording.info.machine not in page_of(prediction, page, (200, 50))


def test_the_comparison_has_measured_beside_predicted_and_no_ratio_of_them():
    text = page_of(on_card(paused(SHORT), "h100"), "compare")
    assert "╭─  A " in text and "╭~  B  PREDICTED for h100" in text
    assert "B is predicted" in text and "B/A" not in text and "×" not in text


def test_the_lesson_on_launches_shows_an_h100_starve_and_a_graph_feed_it(tmp_path):
    async def script(pilot):
        texts = []
        for key in "gm":
            await pilot.press(key)
            await settled(pilot)
            texts.append(shown(pilot))
        return texts

    lesson = find_lesson("launch_bound")
    with ZipFile(lesson.recorded) as archive:
        archive.extractall(tmp_path)
    eager, graph = (paused(tmp_path / name) for name in lesson.run_names)
    eager.other, eager.page = graph, "compare"
    both, mixed = drive(script, eager)
    assert (both.count("PREDICTED for h100"), mixed.count("PREDICTED for h100")) == (3, 2)  # with the header
    row = next(line for line in both.splitlines() if line[2:].startswith("busy"))
    starved, fed = (int(each.rstrip("%")) for each in row.split()[2:4])
    assert starved < 25 and fed > 2 * starved


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.svg", ["--timeline"]),
        ("a.svg", ["--timeline", "--page", "compare"]),
        ("a.cast", ["--at", "sample"]),
    ],
)
def test_an_export_of_a_prediction_says_so(name, options, tmp_path):
    assert main(["export", "mystery-1", "--gpu", "a100", "-o", str(tmp_path / name), *options]) == 0
    text = (tmp_path / name).read_text()
    assert "PREDICTED for a100" in text and "~~~" in text


def test_perfetto_and_a_notebook_say_so_too(tmp_path):
    path = tmp_path / "a.json"
    assert main(["export", "mystery-1", "--gpu", "a100", "-o", str(path)]) == 0
    names = [
        e["args"]["name"] for e in json.loads(path.read_text())["traceEvents"] if e["name"] == "process_name"
    ]
    assert names == ["host, PREDICTED for a100", "device, PREDICTED for a100"]
    shown = show("mystery-1", gpu="a100", token=3, at="sample")
    assert all("PREDICTED for a100" in each and "~~~" in each for each in (shown.svg, shown.html))
    with pytest.raises(ValueError, match="h100"):
        show("mystery-1", gpu="b200")


# Each wait's worth


def two_waits():
    """Each step blocks for 9 ms behind a kernel, and for 7 ms before 5 ms of work that nothing hides."""
    ms, made = (
        10**6,
        [r.RunInfo("p", "", "cuda", "", "", "", 0, None, "", [], "profile"), r.StreamOpened("s")],
    )
    made.append(r.OpTable([r.OpInfo("kernel", "k", kernel="k")]))
    for i in range(6):
        t = 21 * ms * i
        made.append(r.StepBegan(t))
        for n, (name, begin, end) in enumerate([("long", 0, 9), ("short", 9, 16)], 1):
            begin, end = t + begin * ms, t + end * ms
            made += [r.Enqueued(0, [0], [begin + 10], [10]), r.Finished(0, [begin + 30, end - 10])]
            wait = r.Call(name, None, (r.Place(0, 2 * i + n),), "wait")
            made.append(r.Calls([begin + 20, end], [wait, None]))
    recording = Recording([*made, r.Stopped(21 * ms * 6, "length")])
    recording.complete()
    return paused(recording)


def test_waits_are_ranked_by_gain_and_not_by_the_time_blocked():
    scene = two_waits()
    assert [span.name for span in scene.waits] == ["short"] * 6 + ["long"] * 6
    text = page_of(scene, "waits", (140, 44))
    assert "7.0 ms  gain ~5.0 ms  short" in text and "9.0 ms  no gain       long" in text
    assert "blocks for 7.0 ms; without it a step would be at most 5.0 ms shorter (predicted)" in text
    scene.hides_verdicts = True
    assert next(iter(scene.waits)).name == "long" and "gain" not in page_of(scene, "waits")


def test_a_tokens_wait_has_the_gain_of_the_report_and_the_prompts_has_none():
    scene = paused(bundled_path("default"))
    first, *_, last = (Wait(scene.recording, span) for span in scene.waits)
    gain = gains(scene.recording).of_waits[first.place]
    words = f"blocks for {duration(first.duration)}; without it a token would be {shorter_by(gain)}"
    assert words in page_of(scene, "waits", (140, 44))
    assert last.span.begin < scene.recording.steps[1].time and last.span not in scene.ranking.gain_of


def test_the_screen_takes_keys_while_the_gains_are_worked_out(monkeypatch):
    may_finish, by_gain = threading.Event(), scene_module.by_gain
    monkeypatch.setattr(scene_module, "by_gain", lambda *given: may_finish.wait(60) and by_gain(*given))

    async def script(pilot):
        await pilot.press("5", "j")
        await pilot.pause()
        before = shown(pilot)
        may_finish.set()
        await settled(pilot)
        return before, shown(pilot)

    (scene := two_waits()).page = "text"
    before, after = drive(script, scene)
    assert PENDING in before and "longest first" in before
    assert PENDING not in after and "by gain" in after


# The roofline


def test_a_tokens_products_lie_on_the_slope_and_a_prompts_under_the_flat_roof():
    recording = paused(bundled_path("default")).recording
    first, *others = all_steps(recording)
    points = points_of([first], others)
    roofs = roofs_of(recording, points)
    token, prompt = (next(each for each in points if each.is_prompt == wanted) for wanted in (False, True))
    assert (token.name, token.intensity) == ("matvec", pytest.approx(1, rel=0.01))  # 2 FLOP for 2 bytes
    assert roofs.over(token) == pytest.approx(recording.info.bandwidth * 1e9, rel=0.01)
    assert 0.8 < token.speed / roofs.over(token) < 1
    assert prompt.name == "matmul" and not roofs.is_memory_bound(prompt)


def test_the_roofline_says_where_each_roof_comes_from():
    def words(scene):
        return " ".join(page_of(scene, "roofline").replace("│", " ").split())

    pause_at(scene := paused(bundled_path("default")), 5)
    assert "40.8 GB/s, from a plain read" in words(scene) and "real peak was not measured" in words(scene)
    assert "● matvec" in words(scene) and "○ matmul" in page_of(scene, "roofline").splitlines()[2]
    assert "3.35 TB/s, as published. Roof: 989 TFLOP/s in bfloat16" in words(on_card(scene, "h100"))
    scene.recording.add(replace(scene.recording.info, bandwidth=None))
    assert "GB/s, the best kernel's" in words(scene)
    assert "record_shapes" in words(paused(NO_SHAPES))
