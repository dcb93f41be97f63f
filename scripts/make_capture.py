"""Makes docs/live-view.svg again: the real app on the live engine, filmed while it plays two tokens.

The figures in it are this machine's, so run it when nothing else is running.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from streamscope.cli.live.client import EngineProcess
from streamscope.cli.options import RunOptions
from streamscope.tracing.recording import Recording
from streamscope.visualizer.app import StreamscopeApp
from streamscope.visualizer.drawing.picture import Picture
from streamscope.visualizer.export import svg
from streamscope.visualizer.live import Live
from streamscope.visualizer.scene import Scene

OUTPUT = Path(__file__).parent.parent / "docs" / "live-view.svg"
SIZE = (100, 30)
THEME = "dark"
STEPS = range(4, 6)  # there is some text by then, and the screen does not yet stand still for a burst
FRAME_S = 0.1


class Frame(NamedTuple):
    picture: Picture
    phase: str
    seconds: float  # for which it stays


def film(options: RunOptions, steps: range) -> list[Frame]:
    """What `streamscope watch` shows during these steps, with Textual's pilot in place of a terminal."""
    with EngineProcess(options) as engine:
        scene = Scene(Recording(), is_live=True)
        app = StreamscopeApp(scene, Live(engine, scene, options.switches), theme=THEME)
        frames = asyncio.run(_watch(app, steps))
    if failure := scene.recording.failure:
        raise SystemExit(failure.message)
    return frames


async def _watch(app: StreamscopeApp, steps: range) -> list[Frame]:
    scene, frames = app.scene, []
    async with app.run_test(size=SIZE) as pilot:
        while not (scene.recording.failure or scene.is_done):
            moment = scene.playback.moment
            if moment is None:
                await asyncio.sleep(FRAME_S)
            elif moment.step.number < steps.start:
                await pilot.press("right")
            elif moment.step.number in steps:
                picture, phase, began = app.canvas.picture, scene.playback.stretch.phase, monotonic()
                await asyncio.sleep(FRAME_S)
                frames.append(Frame(picture, phase, monotonic() - began))
            else:
                break
    return frames


def animated(frames: list[Frame]) -> str:
    """Each element is written once, in a group that CSS shows during the frames that have it.

    Where nothing may move, what remains is one frame, from the first wait.
    """
    still = len(frames) // 5
    total = sum(frame.seconds for frame in frames)
    rules = [
        f"g{{animation:{total:.2f}s step-end infinite}}",
        "@media(prefers-reduced-motion){g{animation:none!important}}",
    ]
    body = []
    for layer in zip(*(svg.layers(frame.picture, THEME) for frame in frames), strict=True):
        for shown_in, elements in _by_frames(layer).items():
            name = f"k{len(body)}"
            rules.append(f"@keyframes {name}{{{''.join(_keyframes(frames, shown_in))}}}")
            hidden = "" if still in shown_in else ' opacity="0"'
            body.append(f'<g style="animation-name:{name}"{hidden}>{"".join(elements)}</g>')
    return svg.document(["<style>", *rules, "</style>", *body], *SIZE, THEME)


def _by_frames(elements_of_frames: tuple[list[str], ...]) -> dict[frozenset[int], list[str]]:
    """The elements, grouped by the frames that they are in."""
    frames_of = defaultdict(set)
    for i, elements in enumerate(elements_of_frames):
        for element in elements:
            frames_of[element].add(i)
    groups = defaultdict(list)
    for element, indices in frames_of.items():
        groups[frozenset(indices)].append(element)
    return groups


def _keyframes(frames: list[Frame], shown_in: frozenset[int]) -> Iterator[str]:
    elapsed, total = 0.0, sum(frame.seconds for frame in frames)
    for i, frame in enumerate(frames):
        if i == 0 or (i in shown_in) != (i - 1 in shown_in):
            yield f"{round(100 * elapsed / total, 2):g}%{{opacity:{int(i in shown_in)}}}"
        elapsed += frame.seconds


if __name__ == "__main__":
    filmed = film(RunOptions(), STEPS)
    OUTPUT.write_text(animated(filmed), encoding="utf-8")
    seconds = sum(frame.seconds for frame in filmed)
    print(f"{OUTPUT}: {len(filmed)} frames, {seconds:.1f} s, {OUTPUT.stat().st_size / 1000:.0f} KB")
