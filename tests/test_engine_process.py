"""The engine in its own process, as the screen sees it."""

import asyncio
import os
import signal

import pytest

from streamscope.cli.engine_process import EngineProcess
from streamscope.cli.options import RunOptions
from streamscope.tracing.recording import Recording
from streamscope.tracing.steps import step
from support.recordings import assert_possible


@pytest.fixture
def engine(small):
    with EngineProcess(RunOptions("Hi", str(small), device="cpu", max_tokens=6, ignore_eos=True)) as engine:
        yield engine


def follow(engine, when_held):
    recording = Recording()

    async def receive():
        was_held = False
        async for record in engine.records():
            recording.extend([record])
            if recording.is_held and not was_held:
                when_held(recording)
            was_held = recording.is_held

    engine.allow(2)
    asyncio.run(receive())
    return recording


def test_it_holds_between_tokens_and_a_hold_is_in_no_figure(engine):
    held_at = []

    def go_on(recording):
        held_at.append(len(recording.tokens))
        engine.allow(5 if len(held_at) == 1 else None)

    recording = follow(engine, go_on)
    assert (held_at, len(recording.tokens), recording.stopped.reason) == ([2, 5], 6, "length")
    assert_possible(recording)
    hold = next(span for span in recording.spans if span.name == "hold")
    assert step(recording, 1).end <= hold.begin < hold.end <= step(recording, 2).begin


def test_its_death_is_reported(engine):
    recording = follow(engine, lambda _: os.kill(engine._process.pid, signal.SIGKILL))
    assert "the engine was killed" in recording.failure.message
    assert len(recording.tokens) == 2


def test_it_ends_when_nobody_is_watching(engine):
    engine._socket.close()
    assert engine._process.wait(120) == -signal.SIGKILL


def test_bad_input_arrives_as_a_message(tmp_path):
    with EngineProcess(RunOptions(model=str(tmp_path), device="cpu")) as engine:
        failure = follow(engine, None).failure
    assert ("has no config.json" in failure.message, failure.exit_code) == (True, 2)
