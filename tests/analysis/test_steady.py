"""Verdicts are about the steady steps, and are the same wherever they are shown."""

import json

import pytest
from msgspec.structs import replace

from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report, summary
from streamscope.tracing import records as r
from streamscope.tracing import wire
from streamscope.tracing.file import HEADER
from streamscope.visualizer.bundled import BUNDLED, bundled_path
from streamscope.visualizer.export.chrome import chrome_trace
from streamscope.visualizer.pages import screen
from support.profiles import Profile, training
from support.screens import paused, text_of


def loop(host=100, kernel=1000, waits_every=1, n_steps=12, slow=()):
    """In each step the host works, and launches two kernels. It has 50 ms more work in the slow ones."""
    profile, now, free = Profile(), 0, 0
    for step in range(n_steps):
        now += host + (50_000 if step in slow else 0)
        for name in ("gemm", "relu"):
            start = max(now + 5, free)
            profile.launch(now, start, free := start + kernel // 2, name)
            now += 10
        if waits_every and step % waits_every == waits_every - 1:
            profile.call("cudaStreamSynchronize", now, now := max(now, free) + 5)
    profile.call("cudaDeviceSynchronize", now + 1, max(now, free) + 5)
    return profile


@pytest.mark.parametrize(
    ("options", "microseconds", "limited_by", "per_step"),
    [
        ({}, 1110, "device", 1),
        ({"waits_every": 0}, 1000, "device", 0),  # though the host is through a step in 120
        ({"waits_every": 4}, 1000, "device", 1 / 4),
        ({"host": 900}, 1910, "waits", 1),
        ({"host": 900, "waits_every": 0}, 1000, "device", 0),
        ({"host": 5000}, 6010, "host", 1),
        ({"kernel": 20}, 130, "host", 1),
        ({"slow": (1, 2, 3)}, 1110, "device", 1),  # it warms up
        ({"slow": (7,)}, 1110, "device", 1),  # it saves once
        ({"slow": (5, 8, 11)}, 1110, "host", 1),  # that is too often to be left out
    ],
)
def test_the_steady_step(tmp_path, options, microseconds, limited_by, per_step):
    figures = loop(**options).report(tmp_path)
    steady = figures["steady"]
    assert (steady["duration_ns"] / 1000, steady["limited_by"]) == (microseconds, limited_by)
    assert steady["busy_ns"] == 1000 * options.get("kernel", 1000)
    assert (steady["first"], steady["last"] >= 11) == (4 if options.get("slow") == (1, 2, 3) else 2, True)
    waits = {wait["call"]: wait["per_step"] for wait in figures["overall"]["waits"]}
    assert (waits.get("cudaStreamSynchronize", 0), waits["cudaDeviceSynchronize"]) == (per_step, 0)


def test_the_last_turn_is_not_judged_if_it_lacks_the_hosts_work(tmp_path):
    steady = loop(host=5000, n_steps=3).report(tmp_path)["steady"]
    assert (steady["first"], steady["last"], steady["limited_by"]) == (2, 2, "host")


def test_steps_that_ran_only_after_a_long_set_up_are_unclear(tmp_path):
    profile = Profile()
    profile.launch(0, 5, 9_000, "fill")
    for i in range(10):
        profile.launch(10 + 300 * i, 9_000 + 20 * i, 9_020 + 20 * i)
    steady = profile.report(tmp_path)["steady"]
    assert (steady["duration_ns"], steady["busy_ns"], steady["limited_by"]) == (300_000, 20_000, "unclear")


def test_a_wait_that_does_not_repeat_is_not_blamed(tmp_path):
    figures = loop(waits_every=7).report(tmp_path)
    assert {wait["per_step"] for wait in figures["overall"]["waits"]} == {0}
    assert "waits" not in figures["verdict"]


def test_a_file_with_no_launches_is_unclear(tmp_path):
    profile = Profile()
    for t in range(0, 5000, 1000):
        profile.work(t + 1, t, t + 10)
    assert profile.report(tmp_path)["steady"]["limited_by"] == "unclear"


def shown(scene, page):
    scene.page = page
    lines = text_of(screen.draw(scene, 300, 60))
    right = [line.rpartition("││")[2] for line in lines]
    return " ".join(" ".join(right).replace("│", " ").split())


@pytest.mark.parametrize("name", [*BUNDLED, "profile"])
def test_the_screen_the_report_and_the_comparison_give_one_verdict(tmp_path, name):
    path = training(5).save(tmp_path / name) if name == "profile" else bundled_path(name)
    figures, scene = report(read_recording(path)), paused(path)
    scene.playback.seek(scene.recording.steps[2].time)
    scene.other, scene.compared_step = paused(bundled_path("default")), 1
    texts = shown(scene, "profile"), shown(scene, "compare"), summary(figures), full_report(figures)
    assert [figures["verdict"] in " ".join(text.split()) for text in texts] == [True] * 4


def test_a_comparison_is_per_step_and_counts_the_waits(tmp_path):
    scene = paused(loop(host=900, n_steps=14).save(tmp_path / "slow"))
    scene.other = paused(loop(host=900, n_steps=40, waits_every=0).save(tmp_path / "fixed"))
    scene.page = "compare"
    rows = [" ".join(line[1:39].split()) for line in text_of(screen.draw(scene, 80, 24))]
    assert {"a step 1.9 ms 1.0 ms 0.52×", "waits 1 0", "launches 2 2 same"} <= set(rows)


def batches(tmp_path, predicted_for=None):
    """Four steps of 1000 ns, each with a token for three sequences, and a kernel whose work grows."""
    info = r.RunInfo("model", "float32", "cpu", "machine", "software", "2026-01-01", 1, None, "", [])
    made = [replace(info, predicted_for=predicted_for), r.StreamOpened("stream")]
    made.append(r.OpTable([r.OpInfo("kernel", "attention", 0, "attention_kernel", bytes=900)]))
    for i in range(4):
        t, parts = 1000 * i, [r.SequencePart(sequence, 10 * sequence + i, 1) for sequence in range(3)]
        made += [r.StepBegan(t), r.Pass(t, 0, 3, sequences=parts)]
        made.append(r.Enqueued(0, [0], [t + 10], [5], bytes=[900 * i], flops=[450]))
        made.append(r.Finished(0, [t + 20, t + 920]))
        made += [r.Token(t + 950, 3 * i + sequence, "abc"[sequence], [], sequence) for sequence in range(3)]
    (path := tmp_path / "batches").write_bytes(
        HEADER + wire.encode([*made, r.Stopped(4000, "length"), r.Ended()])
    )
    return path


def test_a_step_can_give_a_token_for_each_of_several_sequences(tmp_path):
    figures = report(read_recording(batches(tmp_path)))
    assert [(t["number"], t["id"]) for t in figures["tokens"] if t["sequence"] == 2] == [
        (1, 2),
        (2, 5),
        (3, 8),
        (4, 11),
    ]
    assert figures["steps"][1]["batch"][2] == {"sequence": 2, "position": 21, "n_tokens": 1}
    assert (figures["decode"]["tok_s"], figures["steady"]["limited_by"]) == (3e6, "device")
    kernels = [step["device"]["kernels"][0] for step in figures["steps"]]
    assert [(each["gb_s"], each["gflop_s"]) for each in kernels] == [(1, 0.5), (2, 0.5), (3, 0.5), (4, 0.5)]
    assert "a|b|c" in full_report(figures)


@pytest.mark.parametrize("card", [None, "h100"])
def test_a_prediction_says_so_wherever_it_appears(tmp_path, card):
    path = batches(tmp_path, card)
    figures, scene = report(read_recording(path)), paused(path)
    texts = [summary(figures, hides_verdicts=True), full_report(figures, 2), figures["verdict"]]
    texts.append(json.dumps(json.loads("".join(chrome_trace(scene.recording)))["traceEvents"]))
    texts += [shown(scene, page) for page in ("stream", "inspect", "profile", "waits", "text")]
    measured = paused(bundled_path("default"))
    measured.other = scene
    texts.append(shown(measured, "compare"))
    assert {"predicted for h100" in text.lower() for text in texts} == {bool(card)}
    assert figures["run"]["predicted_for"] == card
