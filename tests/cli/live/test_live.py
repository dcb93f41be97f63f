"""The screen with the real engine in its own process: through the pilot, and through a real terminal."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

pytest.importorskip("textual")
pytest.importorskip("pyte")

from streamscope.analysis.runs import runs
from streamscope.analysis.steps import step
from streamscope.cli.child_process import EngineProcess
from streamscope.cli.options import RunOptions
from streamscope.tracing.recording import Recording
from streamscope.visualizer import live as live_module
from streamscope.visualizer.live import BURST, Live
from streamscope.visualizer.scene import Scene
from support.commands import streamscope
from support.devices import full
from support.recordings import assert_possible, opened
from support.screens import click_on, drive, shown
from support.terminal import PATIENCE_S, terminal


def drive_live(script, small, **options):
    options = RunOptions("Hi", str(small), device="cpu", ignore_eos=True, **options)
    with EngineProcess(options) as engine:
        scene = Scene(Recording(), is_live=True)
        drive(script, scene, Live(engine, scene, options.switches), size=(120, 40))
    assert_possible(scene.recording)
    return scene.recording


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.05)


async def answer_with(pilot, key, text):
    await pilot.press(key)
    pilot.app.screen.query_one("Input").value = str(text)
    await pilot.press("enter")


def test_hold_switch_stop_chat_and_save(small, tmp_path):
    async def script(pilot):
        scene = pilot.app.scene
        recording = scene.recording
        await pilot.press("space")
        await until(lambda: recording.tokens and recording.is_held)
        assert len(recording.tokens) == BURST

        await pilot.press("s")
        assert "int4" in shown(pilot) and "enter apply" in shown(pilot)
        await click_on(pilot, "never")
        await click_on(pilot, "ahead")
        await pilot.press("enter")
        assert "Refused: sync never needs" in shown(pilot)
        await click_on(pilot, "on-read")
        await pilot.press("enter")
        await until(lambda: "--sample ahead" in shown(pilot) and recording.is_held)
        assert [step(recording, n).switches["sample"] for n in (BURST - 1, BURST)] == ["host", "ahead"]
        assert not recording.discards

        await pilot.press("s", *["down"] * 6, "right", "right", "enter")
        await until(lambda: "only 2 layers" in shown(pilot))
        assert pilot.app.live.switches.stages == 1

        await pilot.press("x")
        await until(lambda: recording.stops)
        await pilot.press("enter", *"[/", "enter", "r")
        await until(lambda: len(recording.stops) == 2 and scene.is_done)
        await answer_with(pilot, "enter", "x" * 200)
        await until(lambda: "start a new conversation" in shown(pilot))

        (tmp_path / "notes").write_text("mine")
        for name, outcome in [("notes", "exists already"), ("saved", "Saved")]:
            await answer_with(pilot, "w", tmp_path / name)
            await until(lambda outcome=outcome: outcome in shown(pilot))

    recording = drive_live(script, small, max_tokens=60, context=256)
    assert [stop.reason for stop in recording.stops] == ["stopped", "length", "context"]
    assert [question.text for question in recording.questions] == ["Hi", "[/"]
    assert (opened(tmp_path / "saved").tokens, (tmp_path / "notes").read_text()) == (recording.tokens, "mine")


def test_a_paused_run_can_be_predicted_and_then_goes_on(small):
    async def script(pilot):
        scene = pilot.app.scene
        await until(lambda: scene.recording.is_held and scene.recording.tokens)
        await pilot.press("g")
        assert "first pause it" in shown(pilot)
        await pilot.press("space", "g")
        await until(lambda: "PREDICTED for h100" in shown(pilot))
        assert len(pilot.app.scene.recording.tokens) == len(scene.recording.tokens) == BURST
        await pilot.press("G")
        await until(lambda: len(scene.recording.questions) == 2)
        assert pilot.app.scene is scene and "PREDICTED" not in shown(pilot)

    assert drive_live(script, small, max_tokens=60).predicted_for is None


def test_a_switch_after_the_answer_makes_it_again_and_compares_the_two(small):
    async def script(pilot):
        scene = pilot.app.scene
        await pilot.press("r")
        await until(lambda: scene.is_done)
        await pilot.press("enter", *"So?", "enter")
        await until(lambda: len(scene.recording.stops) == 2 and scene.is_done)
        await pilot.press("s")
        await click_on(pilot, "blocking")
        await pilot.press("4")
        assert "the same switches" not in shown(pilot)  # which the two turns before would be
        await until(lambda: "B  --copy blocking" in shown(pilot) and len(scene.recording.stops) == 3)
        assert "A  --copy async" in shown(pilot) and "--copy blocking" in shown(pilot).splitlines()[0]
        await pilot.press("enter", *"And?", "enter")
        await until(lambda: len(scene.recording.stops) == 4)

    recording = drive_live(script, small, max_tokens=5)
    assert [question.text for question in recording.questions] == ["Hi", "So?", "So?", "And?"]
    _, first, again, _ = runs(recording)
    assert (first[0].position, first[0].n_prompt_tokens) == (again[0].position, again[0].n_prompt_tokens)
    assert [token.id for token in first.tokens] == [token.id for token in again.tokens]


def test_the_screen_outlives_the_engine_and_memory_is_bounded(small, tmp_path, monkeypatch):
    monkeypatch.setattr(live_module, "LARGEST_RECORDING", 5000)

    async def script(pilot):
        await pilot.press("r")
        await until(lambda: pilot.app.scene.recording.stops)
        await pilot.pause(0.3)
        os.kill(pilot.app.live.engine._process.pid, signal.SIGKILL)
        await until(lambda: "the engine was killed" in shown(pilot))
        await answer_with(pilot, "w", tmp_path / "saved")
        await until(lambda: "Saved" in shown(pilot))

    recording, saved = drive_live(script, small, max_tokens=300), opened(tmp_path / "saved")
    assert (recording.size <= 5000, len(saved.tokens), "killed" in saved.failure.message) == (True, 300, True)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("ending", [full(b"q"), b"\x03", full(signal.SIGTERM), signal.SIGKILL], ids=repr)
def test_in_a_real_terminal_any_ending_leaves_no_process_and_restores_it(small, tmp_path, ending):
    with terminal("--model", small, "--device", "cpu", "--ignore-eos", "--trace", tmp_path / "run") as t:
        t.see("copy logits to host")
        assert "LIVE" in t.screen.display[0]
        pid = t.process.pid
        (engine,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.write(t.fd, ending) if isinstance(ending, bytes) else t.process.send_signal(ending)
        assert t.ends_with() == (-ending if ending == signal.SIGKILL else 0)
        t.wait(lambda: not is_running(engine))
        t.wait(lambda: t.is_restored)
    assert opened(tmp_path / "run").tokens


@pytest.mark.full
def test_quitting_while_it_compiles_leaves_no_process_and_a_cache_that_works(small, tmp_path):
    model = ["--model", small, "--device", "cpu", "--max-tokens", "4"]
    with terminal(*model, STREAMSCOPE_CACHE=str(tmp_path)) as t:
        t.see("Compiling")
        t.wait(lambda: any(tmp_path.glob("building-*")))
        pid = t.process.pid
        (engine,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.write(t.fd, b"q")
        assert t.ends_with() == 0
        t.wait(lambda: not any_runs_in_the_group_of(engine))
    assert not any(tmp_path.glob("building-*"))
    afterwards = streamscope("generate", "Hi", *model, STREAMSCOPE_CACHE=tmp_path)
    assert (afterwards.returncode, afterwards.stdout) == (0, streamscope("generate", "Hi", *model).stdout)


def any_runs_in_the_group_of(leader):
    for pid in (int(folder.name) for folder in Path("/proc").glob("[0-9]*")):
        with suppress(ProcessLookupError):
            if os.getpgid(pid) == int(leader) and is_running(pid):
                return True
    return False


def test_when_nothing_can_run_the_recordings_are_offered():
    with terminal("--device", "cpu", CC="no-such-compiler") as t:
        t.see("needs a C compiler")
        os.write(t.fd, b"\r")
        t.see("REPLAY")
        os.write(t.fd, b"q")
        assert (t.ends_with(), b"Traceback" in t.output) == (1, False)


def test_bad_input_closes_the_screen_with_the_message(tmp_path):
    with terminal("--model", tmp_path, "--device", "cpu") as t:
        assert (t.ends_with(), t.is_restored) == (2, True)
        assert b"has no config.json" in t.output.rpartition(b"\x1b[?1049l")[2]


def test_a_replay_needs_no_torch_triton_or_hub():
    absent = "torch=None, triton=None, numpy=None, huggingface_hub=None, tokenizers=None"
    code = f"import sys; sys.modules.update({absent}); import streamscope.cli.__main__"
    with terminal("replay", "default", "ahead", command=[sys.executable, "-c", code]) as t:
        t.see("--sample ahead")
        os.write(t.fd, b"q")
        assert t.ends_with() == 0


def test_a_lesson_opens_its_experiment_with_one_key(small):
    with terminal("learn", "copies_that_block", "--model", small) as t:
        t.see("When an asynchronous copy is not")
        os.write(t.fd, b"a")
        t.see("A blocking copy costs you")
        os.write(t.fd, b"v")
        t.see("B  lesson-4b.jsonl  --copy pageable")
        os.write(t.fd, b"q")
        t.see("visualize")
        os.write(t.fd, b"q")
        assert t.ends_with() == 0


def test_without_torch_a_lesson_shows_what_was_recorded():
    code = "import sys; sys.modules.update(torch=None, triton=None); import streamscope.cli.__main__"
    with terminal("learn", "copies_that_block", command=[sys.executable, "-c", code]) as t:
        for key, then in [
            ("", "visualize"),
            ("v", "--copy pageable"),
            ("q", "visualize"),
            ("r", "Recorded on"),
        ]:
            os.write(t.fd, key.encode())
            t.see(then)
        t.see("Press enter to go back")
        os.write(t.fd, b"\r")
        t.see("visualize")
        os.write(t.fd, b"q")
        assert t.ends_with() == 0
