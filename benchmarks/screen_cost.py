"""What the screen costs: to open, to draw, to answer a key, when paused, and to the engine beside it."""

import asyncio
import fcntl
import gc
import os
import pty
import select
import struct
import subprocess
import tempfile
import termios
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter

from common import COMMAND, long_recording, thin_model_options
from streamscope.tracing.file import read_recording
from streamscope.tracing.report import report
from streamscope.visualizer.app import StreamscopeApp
from streamscope.visualizer.scene import Scene

WIDTH, HEIGHT = 200, 50
KEYS = [*"..2\t\t.", "\x1b[C", *"341a", "\x1b[A", "\x1b[A", *"]f", "\x1b[F", "\x1b[D", "\x1b[H", *".t?"]


class Terminal:
    def __init__(self, process: subprocess.Popen[bytes], fd: int) -> None:
        self.process, self._fd = process, fd

    def press(self, key: str) -> None:
        os.write(self._fd, key.encode())

    def read(self, seconds: float, until: bytes | None = None) -> float:
        """Returns how long it took."""
        begin, seen = perf_counter(), b""
        while (left := begin + seconds - perf_counter()) > 0 and (until is None or until not in seen):
            if select.select([self._fd], [], [], left)[0]:
                seen = seen[-64:] + os.read(self._fd, 1 << 20)
        return perf_counter() - begin

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    def megabytes(self) -> float:
        n_pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return n_pages * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def screen(*arguments: str) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", HEIGHT, WIDTH, 0, 0))
    environment = os.environ | {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
    with subprocess.Popen(
        [*COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ) as process:
        terminal = Terminal(process, ours)
        try:
            yield terminal
        finally:
            process.terminate()
            while process.poll() is None:
                terminal.read(0.1)


async def frames(path: Path) -> None:
    """From moving the playhead to the bytes for the terminal, which a headless app would skip."""
    app = StreamscopeApp(scene := Scene(read_recording(path), name="long"))
    async with app.run_test(size=(WIDTH, HEIGHT)) as pilot:
        gc.freeze()  # as the app does when it has read a file
        await pilot.press("space")
        for name, zoom_out, n_frames in [("one token", False, 400), ("the whole run", True, 100)]:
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
                    update.render_segments(app.console)
                times.append(1000 * (perf_counter() - begin))
                scene.when_idle()
            print(
                f"a frame that shows {name}: median {median(times):.1f} ms, 99th percentile "
                f"{quantiles(times, n=100)[-1]:.1f} ms"
            )


def keys_and_rest(path: Path) -> None:
    with screen("replay", str(path)) as terminal:
        print(f"opening 5,000 tokens: {terminal.read(120, b'Timeline'):.1f} s")
        terminal.press(" ")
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
        return report(read_recording(path), with_tokens=False)["decode"]["tok_s"], first_paint

    rounds = [(live("r"), headless(), live("++++")) for _ in range(5)]
    print(f"first paint: {median(each[0][1] for each in rounds):.2f} s")
    for name, i in [("at real time", 0), ("in slow motion", 2)]:
        print(f"{name}: {median(each[i][0] / each[1] for each in rounds):.0%} of the tokens/s with no screen")


def endless(folder: Path) -> None:
    with screen("watch", "1", *thin_model_options(folder, 2000)) as terminal:
        terminal.read(10, b"streamscope")
        terminal.press("r")
        sizes = []
        for _ in range(10):
            terminal.read(300, b"Done.")
            sizes.append(f"{terminal.megabytes():.0f}")
            terminal.press("g")
            terminal.read(1)
    print(f"the screen's memory after each 2,000 tokens: {', '.join(sizes)} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        long = long_recording(Path(name), 5000)
        asyncio.run(frames(long))
        keys_and_rest(long)
        beside_the_engine(Path(name))
        endless(Path(name))
