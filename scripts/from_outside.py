"""Runs `streamscope` as a user would, in a process of its own, for the scripts that measure it."""

import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

WIDTH, HEIGHT = 200, 50
COMMAND = [sys.executable, "-P", "-m", "streamscope.cli"]

# As many operations a token as the default model has, but each of them tiny.
_THIN_MODEL = {
    **{"model_type": "llama", "vocab_size": 512, "hidden_size": 32, "intermediate_size": 32},
    **{"num_hidden_layers": 30, "num_attention_heads": 2, "num_key_value_heads": 1},
}


def long_recording(folder: Path, n_tokens: int) -> Path:
    (folder / "config.json").write_text(json.dumps(_THIN_MODEL))
    path = folder / f"{n_tokens}.jsonl"
    command = [*COMMAND, "generate", "1", "--model", str(folder), "--random-weights", "--device", "cpu"]
    command += ["--max-tokens", str(n_tokens), "--context", str(n_tokens + 8), "--trace", str(path)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return path


class Terminal:
    """A pseudo-terminal whose output is only searched, never drawn: that would take a core."""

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

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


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
            os.close(ours)
            os.close(theirs)
