"""Drives the app through Textual's pilot."""

import asyncio
import threading
from pathlib import Path

from streamscope.analysis.files import read_recording
from streamscope.visualizer.app import StreamscopeApp
from streamscope.visualizer.export.framing import pause_at
from streamscope.visualizer.scene import Scene
from support import FORMATS

SAMPLE = FORMATS / "version-1.jsonl"


def paused(recording=SAMPLE):
    scene = Scene(read_recording(recording) if isinstance(recording, Path) else recording, name="sample")
    scene.playback.is_paused = True
    return scene


def scene_at(recording, token):
    scene = Scene(recording)
    pause_at(scene, token)
    return scene


def drive(script, scene, live=None, size=(80, 24), **options):
    async def run():
        app = StreamscopeApp(scene, live, **options)
        async with app.run_test(size=size) as pilot:
            await settled(pilot)
            return await script(pilot)

    return asyncio.run(run())


async def settled(pilot):
    """Until the screen shows all that was being worked out in the background."""
    await pilot.pause()
    _finish_simulations(pilot.app)
    await pilot.pause()


def _finish_simulations(app):
    n_done = None
    while n_done != app.background.n_done or app.predict():
        n_done = app.background.n_done
        app.canvas.redraw()
        for thread in threading.enumerate():
            if thread.name == "simulation":
                thread.join()


def strips(pilot):
    return pilot.app.screen._compositor.render_strips()


def shown(pilot):
    return "\n".join(strip.text.rstrip() for strip in strips(pilot)) + "\n"


def after_keys(keys, scene, **options):
    async def script(pilot):
        for key in keys.split():
            await pilot.press(key)
            _finish_simulations(pilot.app)
        await pilot.pause()
        return shown(pilot)

    return drive(script, scene, **options)


async def click_on(pilot, text):
    y, line = next((y, line) for y, line in enumerate(shown(pilot).splitlines()) if text in line)
    await pilot.click(offset=(line.index(text), y))
    await pilot.pause()


def text_of(picture):
    return ["".join(text for text, _ in line) for line in picture.lines]
