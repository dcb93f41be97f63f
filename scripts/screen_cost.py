"""What the screen costs: to open, to draw, to answer a key, when paused, and to the engine beside it.

Given the names of profiles, it measures only what each costs to open and to draw.
"""

import asyncio
import gc
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter

from from_outside import COMMAND, HEIGHT, WIDTH, long_recording, screen

from streamscope.analysis.files import read_recording
from streamscope.analysis.report import report
from streamscope.visualizer.app import StreamscopeApp
from streamscope.visualizer.scene import Scene

KEYS = [*"..2\t\t.", "\x1b[C", *"341a", "\x1b[A", "\x1b[A", *"]f", "\x1b[F", "\x1b[D", "\x1b[H", *".t?"]


async def frames(path: Path) -> None:
    """From moving the playhead to the bytes for the terminal, which a headless app would skip."""
    app = StreamscopeApp(scene := Scene(read_recording(path), name="long"))
    async with app.run_test(size=(WIDTH, HEIGHT)) as pilot:
        gc.freeze()  # as the app does when it has read a file
        await pilot.press("space")
        for name, zoom_out, n_frames in [
            (f"one {scene.recording.step_word}", False, 400),
            ("the whole run", True, 100),
        ]:
            if zoom_out:
                scene.viewport.fit_all()
            else:
                scene.playback.seek(scene.playback.bounds[1] // 2)
            app.canvas.redraw()  # this one is the answer to a key
            times = []
            for _ in range(n_frames):
                begin, scene.playback.is_paused = perf_counter(), False
                scene.playback.advance(1 / 30)
                scene.playback.is_paused = True
                app.canvas.redraw()
                compositor = app.screen._compositor
                compositor.update_widgets({app.canvas})
                if update := compositor.render_update():
                    update.render_segments(app.console)  # type: ignore[union-attr]
                times.append(1000 * (perf_counter() - begin))
                app.between_frames()
            print(
                f"a frame that shows {name}: median {median(times):.1f} ms, 99th percentile "
                f"{quantiles(times, n=100)[-1]:.1f} ms, longest {max(times):.1f} ms"
            )


def keys_and_rest(path: Path) -> None:
    with screen("replay", str(path)) as terminal:
        print(f"opening 5,000 tokens: {terminal.read(120, b'Timeline'):.1f} s")
        terminal.press(" ")
        print(f"all of them are read {terminal.read(120, b'paused'):.1f} s later")
        terminal.read(2)
        delays = []
        for key in KEYS:
            terminal.press(key)
            delays.append(1000 * terminal.read(2, b"\x1b["))
            terminal.read(0.3)
        print(
            f"a key is answered in {median(delays):.0f} ms, and at most {max(delays):.0f} ms, for "
            f"{KEYS[delays.index(max(delays))]!r}"
        )
        before = terminal.cpu_seconds()
        terminal.read(10)
        print(f"paused: {(terminal.cpu_seconds() - before) / 10:.1%} of a core")


def beside_the_engine(folder: Path) -> None:
    path = folder / "run.jsonl"
    options = ["Hi", "--device", "cpu", "--ignore-eos", "--max-tokens", "65"]

    def headless() -> float:
        output = subprocess.check_output([*COMMAND, "generate", *options, "--json"], text=True)
        return float(output.rpartition(":")[2].strip(" }\n"))

    def live(keys: str) -> tuple[float, float]:
        with screen("watch", *options, "--trace", str(path)) as terminal:
            first_paint = terminal.read(10, b"streamscope")
            terminal.press(keys)
            terminal.read(120, b"Done.")
        return report(read_recording(path), with_steps=False)["decode"]["tok_s"], first_paint

    rounds = [(*live("r"), headless(), live("++++")[0]) for _ in range(5)]
    print(f"first paint: {median(each[1] for each in rounds):.2f} s")
    for name, i in [("at real time", 0), ("in slow motion", 3)]:
        print(f"{name}: {median(each[i] / each[2] for each in rounds):.0%} of the tokens/s with no screen")


def opening(path: Path) -> None:
    seconds, megabytes = [], []
    for _ in range(3):
        with screen("replay", str(path)) as terminal:
            seconds.append(terminal.read(300, b"Timeline"))
            megabytes.append(terminal.peak_megabytes())
    print(f"{path.name}: on the screen after {median(seconds):.1f} s, in {max(megabytes):,.0f} MB")


if __name__ == "__main__":
    profiles = [Path(name) for name in sys.argv[1:]]
    for profile in profiles:
        opening(profile)
        asyncio.run(frames(profile))
    if not profiles:
        with tempfile.TemporaryDirectory() as folder:
            long = long_recording(Path(folder), 5000)
            asyncio.run(frames(long))
            keys_and_rest(long)
            beside_the_engine(Path(folder))
