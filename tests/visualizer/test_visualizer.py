"""The screen on fixed recordings. UPDATE_SNAPSHOTS=1 rewrites the snapshots: read their diff."""

import json
import os
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from streamscope.analysis.report import report
from streamscope.common.switches import flags
from streamscope.common.traffic import TRAFFIC
from support import FORMATS
from support.devices import full_after
from support.recordings import damaged

pytest.importorskip("textual")

from textual import events

from streamscope.analysis.files import read_gradually, read_recording
from streamscope.analysis.steps import step_numbers
from streamscope.cli.main import main
from streamscope.common.units import duration
from streamscope.tracing import wire
from streamscope.tracing.file import HEADER, VERSION
from streamscope.tracing.recording import Recording
from streamscope.visualizer import show
from streamscope.visualizer.bundled import BUNDLED, UNLABELLED, bundled_path
from streamscope.visualizer.input.navigation import Navigation
from streamscope.visualizer.pages import screen
from streamscope.visualizer.playback import BY_OPERATION
from streamscope.visualizer.scene import PAGES
from streamscope.visualizer.views import timeline
from streamscope.visualizer.views.axis import Axis
from support.recordings import opened
from support.screens import SAMPLE, after_keys, click_on, drive, paused, scene_at, shown, strips, text_of

SNAPSHOTS = Path(__file__).with_name("snapshots")
NEWEST = FORMATS / f"version-{VERSION}.jsonl"
NEXT = "full_stop "
SHOTS = {
    "enqueue": "right " + NEXT * 3,
    "wait": "right right " + NEXT * 20,
    "ahead": "right " * 5 + NEXT * 9,
    "stale": "right " * 8,
    "fault": "end",
    "whole-run": "right right a",
    "zoomed": "right " + NEXT * 9 + "up " * 5,
    "inspect": "right " + NEXT * 9 + "i tab",
    "profile": "right p",
    "compare": "right right c",
    "help": "question_mark",
}


@pytest.mark.parametrize("size", [(80, 24), (200, 50)], ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("name", SHOTS)
def test_snapshot(name, size):
    text, path = after_keys(SHOTS[name], paused(), size=size), SNAPSHOTS / f"{name}-{size[0]}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert text == path.read_text()


def assert_whole(scene, width, height):
    lines = text_of(screen.draw(scene, width, height))
    assert [cell_len(line) for line in lines] == [width] * height
    assert all(line.replace("\u3000", " ").isprintable() for line in lines)
    return "\n".join(lines)


@pytest.mark.parametrize(
    "path", full_after(4, [SAMPLE, *map(bundled_path, BUNDLED)]), ids=lambda path: path.stem
)
def test_every_page_fills_any_size_at_any_instant(path):
    scene, chance = paused(opened(path)), random.Random(0)
    scene.other = paused() if path != SAMPLE else None
    for _ in range(80):
        scene.playback.seek(chance.randint(*scene.playback.bounds))
        scene.viewport.zoom(
            2 ** chance.uniform(-12, 12)
        ) if chance.random() < 0.7 else scene.viewport.fit_token()
        scene.page, scene.listing = chance.choice([*PAGES, "stream"]), chance.randrange(3)
        width, height = chance.choice([(80, 24), (chance.randint(1, 260), chance.randint(1, 70))])
        text = assert_whole(scene, width, height)
        if width >= 80 and height >= 24:
            assert all(word in text.partition("\n")[0] for word in ("REPLAY", "cpu, ", ", 1"))
            assert scene.page != "stream" or ("batch" if scene.recording.is_server else "copy") in text


def test_every_page_can_be_drawn_after_every_record():
    scene = paused(Recording())
    scene.is_live = True
    for line in NEWEST.read_bytes().splitlines()[1:]:
        scene.recording.add(wire.decode(line))
        scene.playback.seek(scene.playback.bounds[1])
        for scene.page in PAGES:
            assert_whole(scene, 160, 45)


def test_the_oldest_tokens_can_be_forgotten():
    whole, cut = (paused(bundled_path("default")) for _ in range(2))
    size = cut.recording.size
    cut.recording.forget_before(cut.recording.steps[10].time)
    assert (cut.recording.size < 0.6 * size, step_numbers(cut.recording)) == (True, range(10, 24))
    for scene in (whole, cut):
        scene.playback.seek(whole.playback.step(22).begin + 10**7)
    assert text_of(screen.draw(cut, 80, 24))[4:] == text_of(screen.draw(whole, 80, 24))[4:]
    cut.playback.seek(0)
    assert "Timeline: token 11" in assert_whole(cut, 80, 24)


def test_slow_motion_shows_every_phase_and_says_how_short_one_was():
    scene = paused(bundled_path("default"))
    scene.playback.skip_token(2)
    scene.playback.is_paused, frames = False, {}
    while scene.playback.moment.step.number == 2:
        frames.setdefault(scene.playback.stretch.phase, []).append(assert_whole(scene, 80, 24))
        scene.playback.advance(1 / 10)
    frames.pop("other", None)  # several moments, each shorter than a frame: the next test times them
    assert list(frames) == ["enqueue", "wait", "copy", "sample"]
    assert all(10 <= len(each) <= 32 for each in frames.values())
    for phase, phrases in {
        "enqueue": ["took", "STALE token 2's", "▶  ctx.decode(batch)"],
        "wait": ["STALE token 2's", "└ synchronize", "↓ copy logits to host", "copy is last, behind"],
        "copy": ["took", "IN FLIGHT token 3's", "▶ copy logits to host"],
        "sample": ["READY", "Stream: empty", "A profiler attributes"],
    }.items():
        assert all(phrase in frames[phase][len(frames[phase]) // 2] for phrase in phrases), phase


def test_slow_motion_does_not_linger_between_the_calls():
    playback, seconds = paused(bundled_path("default")).playback, 0
    for stretch in playback.story(2).stretches:
        playback.seek(stretch.begin)
        seconds += (stretch.phase == "other") * stretch.duration / 1e9 / playback.rate
    assert 0 < seconds <= 0.2


@pytest.mark.parametrize(
    "name", [n for n, each in (BUNDLED | UNLABELLED).items() if "--traffic" not in each.options]
)
def test_the_screen_and_the_report_give_the_same_phases(name):
    scene = paused(bundled_path(name))
    for token in report(scene.recording)["tokens"]:
        scene.playback.seek(scene.playback.step(token["number"] - 1).end - 1)
        text = assert_whole(scene, 200, 50)
        shown = dict(re.findall(r"│ [»↓* ] (\w+) +[━┈]+ +[\d.]+ [nµm]?s +([\d.]+%)", text))
        times = {phase: time for phase, time in token["host"]["phases_ns"].items() if time}
        assert shown == {phase: f"{time / token['duration_ns']:.1%}" for phase, time in times.items()}


@pytest.mark.parametrize("size", [(80, 24), (80, 40), (100, 30), (116, 50), (200, 50)], ids=str)
def test_the_line_that_waits_is_never_cut(size):
    scene = scene_at(opened(bundled_path("default")), token=None)
    scene.playback.seek(scene.playback.stretch.end - 1)  # when its time takes the most room
    assert "logits = ctx.get_logits_ith(-1)" in assert_whole(scene, *size)


def test_a_copys_mark_cuts_no_label():
    playback = paused(bundled_path("default")).playback
    step, rows = playback.step(5), []
    for columns in range(20, 160):
        lanes = dict(timeline.rows_of(playback.recording, Axis(step.begin, step.end, columns), 6))
        rows.append("".join(letter for letter, _ in lanes["stream"]))
    labels = {found[1].strip() for row in rows if (found := re.search("▏(hea[^↓]*)↓", row))}
    head = next(op for op in step.ops if op.info.name == "head")
    assert labels == {"head", f"head, {duration(head.duration)}"}


def test_a_small_profile_names_why_the_host_left_the_device_idle():
    scene = scene_at(opened(bundled_path("launch-bound")), token=None)
    scene.page = "profile"
    assert "still launching" in assert_whole(scene, 80, 24)


def test_stepping_visits_every_operation_forwards_and_back():
    playback = paused().playback
    ran = [op for op in playback.recording.ops_running(0, playback.bounds[1]) if op.info.kind != "wait"]
    ran.sort(key=lambda op: op.start)
    for by, expected in [(1, ran), (-1, ran[-2::-1])]:
        for op in expected:
            playback.skip_operation(by)
            assert playback.operation == op


def test_the_speed_goes_from_single_operations_to_real_time():
    playback = paused(bundled_path("default")).playback
    playback.is_paused = False
    playback.change_pace(-99)
    playback.advance(0.7)
    assert (playback.pace, playback.operation.number) == (BY_OPERATION, 0)
    playback.change_pace(99)
    before = playback.time
    playback.advance(0.1)
    assert playback.time - before == 10**8


def test_zoom_goes_from_the_whole_run_to_one_microsecond():
    scene = paused(bundled_path("default"))
    assert "Timeline: tokens 1 to 24" in after_keys("a", scene)
    while (op := scene.playback.operation).info.name != "residual" or op.n_tokens > 1:
        scene.playback.skip_operation(1)
    text = after_keys("f " + "up " * 20, scene, size=(200, 50))
    assert "1.0 µs across" in text
    assert f"▏{op.info.title}" in text


def test_the_mouse():
    async def script(pilot):
        scene = pilot.app.scene
        await pilot.press("right", "right")
        await click_on(pilot, "wait ›")
        assert scene.playback.stretch.phase == "wait"
        await click_on(pilot, "4 compare")
        await click_on(pilot, "back")
        title = (
            next(line for line in shown(pilot).splitlines() if "│ · layer" in line)
            .split("│ · ")[1][:26]
            .strip()
        )
        await click_on(pilot, f"· {title}")
        assert (scene.page, scene.playback.operation.info.title) == ("inspect", title)
        await click_on(pilot, " IR ")
        assert "tt.func" in shown(pilot)

        await pilot.press("escape")
        (begin, end), y = scene.viewport.window(), 38
        await pilot.click(offset=(13 + 185 // 4, y))
        assert scene.playback.time == pytest.approx(begin + (end - begin) / 4, abs=(end - begin) / 100)
        pilot.app.canvas.post_message(events.MouseScrollUp(None, 100, y, 0, 0, 0, False, False, False))
        await pilot.pause()
        begin, narrower_end = scene.viewport.window()
        assert narrower_end < end
        await pilot.mouse_down(offset=(100, y))
        pilot.app.canvas.post_message(events.MouseMove(None, 90, y, -10, 0, 1, False, False, False))
        await pilot.pause()
        assert scene.viewport.window()[0] > begin

    drive(script, paused(bundled_path("default")), size=(200, 50))


def test_resizing_the_palette_and_the_theme():
    async def script(pilot):
        await pilot.resize_terminal(30, 8)
        assert "Enlarge" in shown(pilot)
        await pilot.resize_terminal(120, 40)
        await pilot.press("ctrl+p", *"dark or")
        await pilot.pause(0.5)
        await pilot.press("enter")
        await pilot.pause(0.2)
        return next(iter(strips(pilot)[5])).style.bgcolor.name

    assert drive(script, paused()) == "#fcfcfa"


def test_with_no_file_the_bundled_recordings_are_offered():
    scene = paused(Recording())
    scene.name = ""
    assert "--sync never" in after_keys("down enter space", scene)


def test_two_files_are_compared_by_the_switch_that_differs():
    scene = paused(bundled_path("default"))
    scene.other = paused(bundled_path("never"))
    text = after_keys("c", scene)
    assert all(
        each in text
        for each in ("A  sample  --sync on-read ─", "B  sample  --sync never ─", "differs from token 1")
    )
    axes = [line for line in text.splitlines() if "╵0" in line]
    assert axes[0][:30] == axes[1][:30]
    assert "A  sample  --sync never" in after_keys("b", scene)


@pytest.mark.parametrize(
    ("weights", "title"), [("auto", "A  sample  the same switches"), ("int4", "A  sample  --weights auto")]
)
def test_a_recording_without_a_switch_has_its_default(weights, title):
    scene = paused(FORMATS / "version-1.jsonl")
    scene.other = paused(FORMATS / "version-1.jsonl")
    for switched in scene.other.recording.switches:
        switched.switches["weights"] = weights
    assert title in after_keys("c", scene, size=(130, 36))


def test_a_crowded_header_still_names_the_weights():
    scene = paused(bundled_path("default"))
    scene.recording.switches[0].switches.update(launch="graph", sample="ahead", ubatch=4, weights="int4")
    assert "--weights int4" in after_keys("", scene, size=(80, 24)).splitlines()[0]


def test_a_long_file_plays_while_the_rest_is_read():
    scene = paused(Recording())
    scene.loading = read_gradually(bundled_path("default"), scene.recording)
    assert "Reading sample" in assert_whole(scene, 80, 24)
    while not scene.can_play:
        scene.loaded = next(scene.loading)
    scene.playback.seek(scene.playback.bounds[1])
    text = assert_whole(scene, 80, 24)
    assert (scene.loaded < 1, scene.is_done, "Timeline" in text, "reading" in text) == (
        True,
        False,
        True,
        True,
    )


def test_two_files_are_not_swapped_until_they_have_been_read():
    viewer, scene = Navigation(), paused(Recording())
    viewer.scene, scene.other = scene, paused(Recording())
    scene.loading = read_gradually(SAMPLE, scene.other.recording)
    viewer.action_swap()
    assert viewer.scene is scene


@pytest.mark.parametrize(
    "keys", [SHOTS["wait"], SHOTS["inspect"], SHOTS["profile"], SHOTS["compare"], "f1", "o"]
)
def test_ascii_and_no_color(monkeypatch, keys):
    async def script(pilot):
        await pilot.press(*keys.split())
        await pilot.pause()
        styles = [segment.style for strip in strips(pilot) for segment in strip if segment.text.strip()]
        assert {color.is_default for style in styles for color in (style.color, style.bgcolor)} == {True}
        assert any(style.reverse for style in styles)  # bars are still bars
        return shown(pilot)

    monkeypatch.setenv("NO_COLOR", "1")
    text = drive(script, paused(bundled_path("default")), is_ascii=True, size=(160, 45))
    assert text.isascii()
    assert set(re.findall(r"\w*\?.{0,4}", text.replace("blue?", ""))) <= {"? hel", "? q h", "? not"}


HOSTILE = "[/INST] [/ [b]x \x1b[2J\x9b\r\x07 日本 👨‍👩‍👧 ❤️ é́ <script>&{x}"


@pytest.fixture
def hostile(tmp_path):
    """Every string that a recording is free to choose."""
    records = list(map(wire.decode, NEWEST.read_bytes().splitlines()[1:]))
    for i, record in enumerate(records):
        changes = {
            name: HOSTILE
            for name in ("text", "model", "machine", "message", "name", "device")
            if hasattr(record, name)
        }
        changes |= {
            "Token": lambda r: {"candidates": [(HOSTILE, 0.5)]},
            "HostLoop": lambda r: {"lines": [line + HOSTILE for line in r.lines]},
            "KernelCode": lambda r: {
                "listings": {HOSTILE: HOSTILE, "C": HOSTILE},
                "constants": {HOSTILE: HOSTILE},
            },
            "OpTable": lambda r: {"entries": [e._replace(name=HOSTILE, kernel=HOSTILE) for e in r.entries]},
            "Calls": lambda r, i=i: {
                "calls": [call and call._replace(name=call.name + HOSTILE * (i % 2)) for call in r.calls]
            },
        }.get(type(record).__name__, lambda r: {})(record)
        records[i] = replace(record, **changes)
    path = tmp_path / "hostile.jsonl"
    path.write_bytes(HEADER + wire.encode(records))
    return path


def test_text_stays_text(hostile):
    scene = paused(hostile)
    for _ in range(60):
        for _ in range(7):
            scene.playback.skip_operation(1)
        for scene.page in PAGES:
            assert_whole(scene, *random.choice([(80, 24), (200, 50)]))
    assert "> [/INST] [/ [b]x ␛[2J�␍␇ 日本 👨👩👧 ❤" in after_keys("right", paused(hostile), size=(200, 50))


def test_an_svg_holds_the_screen_as_text(hostile, tmp_path):
    assert main(["export", str(hostile), "-o", str(tmp_path / "slide.svg"), "--token", "2"]) == 0
    root = ElementTree.parse(tmp_path / "slide.svg").getroot()
    assert {element.tag.rpartition("}")[2] for element in root.iter()} == {"svg", "rect", "path", "text"}
    text = " ".join(root.itertext())
    assert all(each in text for each in ("Timeline: token 2", "[/INST] [/ [b]x", "<script>&{x}", "日"))
    assert main(["export", "default", "-o", str(tmp_path / "slide.svg"), "--token", "99"]) == 2


def test_a_notebook_gets_a_timeline():
    text = " ".join(ElementTree.fromstring(show("pipeline", token=1)._repr_svg_()).itertext())
    assert all(each in text for each in ("stage 1", "stage 2", "64-127", "synchronize"))


@pytest.mark.full
def test_a_damaged_recording_that_opens_can_be_drawn(tmp_path):
    lines, path, n_opened = SAMPLE.read_text().splitlines(), tmp_path / "damaged", 0
    for seed in range(150):
        chance, changed = random.Random(seed), list(lines)
        i = chance.randrange(1, len(lines))
        changed[i : i + 1] = chance.choice([[], [json.dumps(damaged(json.loads(lines[i]), chance))]])
        path.write_text("\n".join(changed) + "\n")
        try:
            scene = paused(read_recording(path))
        except ValueError:
            continue
        n_opened += 1
        for scene.page in [*PAGES, "stream", "stream"]:
            scene.playback.seek(chance.randint(*scene.playback.bounds))
            assert_whole(scene, 140, 40)
    assert n_opened > 40


@pytest.mark.parametrize("name", BUNDLED)
def test_each_bundled_recording_was_made_with_its_options(name):
    recording, options = opened(bundled_path(name)), BUNDLED[name].options
    size = re.match(r"--max-tokens (\d+)|--traffic (\w+)", options)
    if size[1]:
        assert len(recording.tokens) == int(size[1])
    else:
        assert [each.text for each in recording.arrivals] == [
            each.question for each in TRAFFIC[size[2]].visits
        ]
    switches = re.sub(r"--model \S+", "", options[size.end() :])
    assert sorted(flags(recording.switches[0].switches, "cpu").split()) == sorted(switches.split())
    assert recording.info.machine
