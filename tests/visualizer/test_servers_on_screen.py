"""What the screen, the report and the exports make of a server's run, and of a run with guesses."""

import re

import pytest

from streamscope.analysis.prediction import predicted
from streamscope.analysis.report import report
from streamscope.analysis.steps import all_steps
from streamscope.cli.main import main
from streamscope.visualizer.bundled import bundled_path
from streamscope.visualizer.pages import screen
from streamscope.visualizer.terminal_app import to_ascii
from support.recordings import opened
from support.screens import after_keys, paused, scene_at, text_of


def at_each_step(name):
    recording = opened(bundled_path(name))
    scenes = (scene_at(recording, step.number + 1) for step in all_steps(recording))
    return ["\n".join(text_of(screen.draw(scene, 80, 24))) for scene in scenes]


def some(name, pattern):
    return [text for text in at_each_step(name) if re.search(pattern, text)]


def test_each_bundled_run_shows_its_idea_at_80_by_24_with_no_colour():
    (joining,) = some("continuous", "C joins the batch")
    for part in [
        "A decoding",
        "C prompt",
        "batch: A B C×",
        "+AABBCC",
        "▶   tokens = previous.wait()",
        "tok/s",
    ]:
        assert part in joining
    assert "?" not in to_ascii(joining.replace("?", ""))
    assert some("continuous", r"queued .*step 10.*\n.*running .*step 9")
    assert not some("no-overlap", r"queued .*step \d") and some("no-overlap", "device stood idle")
    assert some("static", r"(?s)B waiting.*Static batching lets nobody in")
    assert some("prefix-hit", r"(?s)\+\+\+\+A.*are in the\s+prefix cache") and some("prefix-hit", "○○")
    assert some("preemption", r"(?s)C preempted.*is preempted") and some("preemption", "room for C again")


def test_the_comparison_has_the_reports_figures():
    scene = paused(bundled_path("continuous"))
    scene.other = paused(bundled_path("static"))
    a, b = (report(each.recording, with_steps=False)["serving"] for each in (scene, scene.other))
    assert a["answer_tokens"] == b["answer_tokens"] == len(scene.recording.tokens)
    assert a["mean_batch"] > b["mean_batch"] and a["first_token_ns"] < b["first_token_ns"]
    assert re.search(rf"answer tokens/s +{a['tok_s']:.0f} +{b['tok_s']:.0f} ", after_keys("4", scene))


def test_a_prediction_keeps_the_requests_and_shortens_their_times():
    recording = opened(bundled_path("preemption"))
    here, there = (report(each, with_steps=False) for each in (recording, predicted(recording, "h100")))
    assert [each["answer"] for each in here["requests"]] == [each["answer"] for each in there["requests"]]
    assert there["serving"]["preemptions"] == 1
    assert there["serving"]["between_tokens_ns"] < here["serving"]["between_tokens_ns"] / 3


@pytest.mark.parametrize("name", ["prefix-hit", "speculation"])
@pytest.mark.parametrize("ending", ["svg", "json"])
def test_exports(name, ending, tmp_path, capsys):
    assert main(["export", name, "--gpu", "t4", "-o", str(path := tmp_path / f"out.{ending}")]) == 0
    assert "predicted" in path.read_text().lower()
    assert main(["report", name]) == 0
    assert ("prefix cache saved" if name == "prefix-hit" else "were kept") in capsys.readouterr().out


def test_a_guess_is_shown_and_then_whether_it_was_kept():
    scene = paused(bundled_path("speculation"))
    step = next(each for each in all_steps(scene.recording) if each.guessed and 0 < each.guessed.n_kept < 3)
    words = [each.strip() for each in step.guessed.texts]
    scene.playback.seek(step.guessed.time)
    before = "\n".join(text_of(screen.draw(scene, 140, 40)))
    assert all(f"?{word}" in before for word in words) and re.search(r"│ draft .*\w", before)
    scene.playback.seek(step.tokens[-1].time)
    after = "\n".join(text_of(screen.draw(scene, 140, 40)))
    assert f"✓{words[0]}" in after and f"✗{words[-1]}" in after and "tokens a pass" in after
