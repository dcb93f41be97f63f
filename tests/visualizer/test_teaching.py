"""What a class sees: which recording it is, no answer too early, and nothing that misleads."""

import re

import pytest

pytest.importorskip("textual")

from msgspec.structs import replace

from streamscope.common.switches import Switches, flags
from streamscope.visualizer.bundled import BUNDLED, UNLABELLED, bundled_path, shown_names
from streamscope.visualizer.export.framing import pause_at, scene_of
from streamscope.visualizer.pages import screen
from streamscope.visualizer.scene import PAGES
from streamscope.visualizer.views import timeline
from streamscope.visualizer.views.axis import Axis, cut_at
from support.devices import full_after
from support.recordings import opened
from support.screens import after_keys, text_of

SIZES = [(80, 24), (130, 36)]


def replay_of(*names, token=None):
    scene = scene_of([opened(bundled_path(name)) for name in names], names)
    pause_at(scene, token)
    return scene


def drawn(scene, size):
    return "\n".join(text_of(screen.draw(scene, *size)))


@pytest.mark.parametrize("size", full_after(1, SIZES))
@pytest.mark.parametrize("mystery", UNLABELLED)
def test_every_page_names_its_recording_and_claims_no_switches_for_a_mystery(mystery, size):
    scene = replay_of("default", mystery)
    for scene.page in PAGES:
        assert " default " in drawn(scene, size).splitlines()[0]
    scene.page = "compare"
    titles = re.findall(r"╭─  ([AB] .*?) ─", drawn(scene, size))
    assert titles == ["A  default", f"B  {mystery}  its switches were not recorded"]
    assert f" {mystery} " in after_keys("b 3", scene, size=size).splitlines()[0]


def test_folders_are_named_only_if_they_tell_two_files_apart():
    assert shown_names(["old/a.json", "new/b.json"]) == ["a.json", "b.json"]
    assert shown_names(["old/a.json", "new/a.json"]) == ["old/a.json", "new/a.json"]


@pytest.mark.parametrize(
    ("page", "answer"),
    [
        ("stream", "waits after every"),
        ("profile", "Waiting after"),
        ("compare", "Waiting after"),
        ("waits", "asked to wait"),
    ],
)
def test_verdicts_are_hidden_until_v(page, answer):
    scene = replay_of("mystery-2", "default")
    scene.page, scene.hides_verdicts = page, True
    hidden = drawn(scene, (130, 36))
    assert answer not in hidden and "What do you think?" in hidden and "v reveal" in hidden
    assert answer in after_keys("v", scene, size=(130, 36))


@pytest.mark.parametrize("size", [(60, 36), (80, 24), (130, 36)])
def test_v_reveals_the_labs_verdict_at_every_size(size):
    scene = replay_of("mystery-2", "default")
    scene.page, scene.hides_verdicts = "compare", True
    assert "Waiting after" not in drawn(scene, size)
    assert "Waiting after" in after_keys("v", scene, size=size)


@pytest.mark.parametrize("size", [(60, 18), (60, 36), (70, 24)])
def test_a_narrow_comparison_names_its_figures(size):
    scene = replay_of("default", "never")
    scene.page = "compare"
    assert re.search(r"│ tokens/s +[\d.]+ +[\d.]+ +noise", drawn(scene, size))


@pytest.mark.parametrize("size", SIZES)
def test_beside_a_slow_run_each_token_still_has_its_own_wait(size):
    scene = replay_of("mystery-3", "default")
    scene.page = "compare"
    host, copies = (re.findall(rf"│ {name} .*", drawn(scene, size))[1] for name in ("host", "stream"))
    assert host.count("»") >= max(12, copies.count("↓"))


def test_the_text_page_says_which_switches_made_an_answer():
    assert "blue?  --sync never" in after_keys("6", replay_of("never"))


def test_before_the_vote_the_profile_shows_only_the_hosts_side():
    scene = replay_of("default")
    scene.page, scene.hides_verdicts = "profile", True
    text = drawn(scene, (200, 50))
    assert "synchronize" in text and "matvec" not in text and "Timeline" not in text


@pytest.mark.parametrize("name", BUNDLED | UNLABELLED)
def test_the_hosts_row_has_only_whole_labels(name):
    playback = replay_of(name).playback
    recording = playback.recording
    names = {span.name for span in recording.spans_begun(*playback.bounds)}
    whole = re.compile(
        "|".join(rf"{each}(, [\d.]+ [nµm]?s)?" for each in sorted(names, key=len, reverse=True))
    )
    for number in range(4):
        step = playback.step(number)
        for columns in (45, 65, 115):
            for height in (4, 8):
                rows = timeline.rows_of(recording, Axis(step.begin, step.end, columns), height)
                for cells in (rows[0][1], cut_at(rows[0][1], columns // 9), cut_at(rows[0][1], columns // 5)):
                    row = "".join(letter for letter, _ in cells)
                    assert not re.search(r"\w", whole.sub("", row)), row


def test_a_small_screen_has_a_blocking_copys_wait_in_the_hosts_row():
    for token in range(1, 11):
        assert re.search(r"│ host .* blocking copy ▄", drawn(replay_of("blocking", token=token), (80, 24)))


@pytest.mark.parametrize("is_live", [False, True])
def test_digits_mean_pages_and_the_footer_offers_them(is_live):
    scene = replay_of("default")
    scene.is_live = is_live
    *_, strip, _, _, footer = drawn(scene, (130, 36)).splitlines()
    assert "enqueue" in strip and not re.search(r"\d (enqueue|wait|copy|sample)", strip)
    assert all(f"{i} {page}" in footer for i, page in enumerate(PAGES[1:], 2))
    for scene.page in PAGES:
        assert "1-7 pages" in drawn(scene, (80, 24)).splitlines()[-1]


def test_the_text_scrolls_back_to_the_question():
    scene = replay_of("default", token=24)
    tokens = scene.recording.tokens
    tokens[:] = [replace(token, text=f"line {i}\nmore\n") for i, token in enumerate(tokens)]
    assert "line 20" not in after_keys("", scene)
    newest = after_keys("pageup", scene)
    assert "line 22" in newest and "line 14" in newest and "blue?" not in newest
    oldest = after_keys("pageup " * 9, scene)
    assert "> Why is the sky blue?" in oldest and "line 0" in oldest and "↓ later" in oldest
    assert "blue?" not in after_keys("down", scene)  # scrolling past the start is not remembered


@pytest.mark.parametrize("size", SIZES)
def test_the_gauge_never_reads_more_than_its_whole(size):
    readings = []
    for ceiling in (5.0, 99.04):
        scene = replay_of("default")
        scene.recording.info = replace(scene.recording.info, bandwidth=ceiling)
        readings.append(re.search(r"[\d.]+ (of [\d.]+ )?GB/s +(\d+% busy|[━┈])", drawn(scene, size))[1])
    assert readings == [None, "of 99.0 "]


@pytest.mark.parametrize(
    ("chosen", "device", "shown"),
    [
        ({}, "cpu", ""),
        ({}, "cuda", ""),
        ({"launch": "graph"}, "cpu", "--launch graph"),
        ({"launch": "eager"}, "cuda", "--launch eager"),
        ({"sync": "every-op"}, "cuda", "--sync every-op"),
    ],
)
def test_only_what_was_chosen_is_shown(chosen, device, shown):
    assert flags(vars(Switches(**chosen).resolved(prefers_graphs=device == "cuda")), device) == shown


def test_the_header_of_someone_who_chose_nothing():
    assert "--" not in drawn(replay_of("default"), (200, 50)).splitlines()[0]
