"""The screen, driven by Textual's pilot, on a real run in which the stream was held up."""

import asyncio
from dataclasses import replace

import pytest

from streamscope.cli.options import RunOptions
from streamscope.cli.prepare import prepared
from streamscope.tracing.records import RunInfo, Token

StreamscopeApp = pytest.importorskip("streamscope.visualizer.app", exc_type=ImportError).StreamscopeApp


class Replayed:
    def __init__(self, records):
        self._records = records

    async def records(self):
        for record in self._records:
            yield record

    def allow(self, n_tokens):
        pass


@pytest.fixture(scope="module")
def records(small):
    records = []
    options = RunOptions("Hi", str(small), device="cpu", max_tokens=4, ignore_eos=True)
    with prepared(options, lambda *_: None, records.extend) as (generation, _):
        list(generation)
    return records


def screen_at(records, choose_time, size=(120, 40)):
    async def look():
        app = StreamscopeApp(Replayed(records))
        async with app.run_test(size=size) as pilot:
            await pilot.press("space")
            app.playback.time = choose_time(app.playback)
            app._redraw()
            await pilot.pause()
            return [strip.text for strip in app.screen._compositor.render_strips()]

    return asyncio.run(look())


def test_the_buffer_is_stale_until_the_copy_has_run(records):
    for time, state in [("enqueued", "STALE"), ("start", "IN FLIGHT"), ("end", "READY")]:
        screen = "\n".join(
            screen_at(records, lambda playback, time=time: getattr(playback.step(2).copy, time))
        )
        assert state in screen
        assert "copy logits to host" in screen


def test_text_stays_text(records):
    text = "[/INST] [bold]x[/ \x1b[2J"
    changed = [
        replace(r, text=text)
        if isinstance(r, Token)
        else replace(r, prompt=text)
        if isinstance(r, RunInfo)
        else r
        for r in records
    ]
    screen = screen_at(changed, lambda playback: playback.step(2).begin, (80, 24))
    assert "\n".join(screen).count("[/INST] [bold]x[/ ␛[2J") == 3
    assert {len(line) for line in screen} == {80}
