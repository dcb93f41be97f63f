"""Makes the bundled recordings again, on this machine: all of them, or those that are named."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from streamscope.tracing import wire
from streamscope.tracing.file import HEADER
from streamscope.tracing.records import Enqueued, KernelCode, OpTable, Status, Switched
from streamscope.visualizer.bundled import BUNDLED, UNLABELLED, bundled_path

_COMMAND = [sys.executable, "-P", "-m", "streamscope.cli"]


def serve_until_idle(options: list[str], path: Path) -> None:
    path.unlink(missing_ok=True)
    with subprocess.Popen([*_COMMAND, "serve", "--port", "0", *options]) as server:
        while server.poll() is None and not (path.exists() and path.read_bytes().count(b'"Held"') > 1):
            time.sleep(3)  # seldom, since looking takes a core from the engine
        server.send_signal(signal.SIGTERM)


def make_smaller(path: Path, *, keeps_switches: bool) -> None:
    records = map(wire.decode, path.read_bytes().splitlines()[1:])
    kept = [each for each in records if not isinstance(each, KernelCode | Status)]
    # A server binds every shape of batch, and a short run uses few of them.
    table = [info for each in kept if isinstance(each, OpTable) for info in each.entries]
    used = sorted({op for each in kept if isinstance(each, Enqueued) for op in each.ops})
    new = {old: i for i, old in enumerate(used)}
    kept = [replace(r, ops=[new[op] for op in r.ops]) if isinstance(r, Enqueued) else r for r in kept]
    kept = [OpTable([table[op] for op in used]), *(each for each in kept if not isinstance(each, OpTable))]
    if not keeps_switches:
        kept = [replace(each, switches={}) if isinstance(each, Switched) else each for each in kept]
    path.write_bytes(HEADER + wire.encode(kept))


parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed on to streamscope.")
parser.add_argument("--only", nargs="+", choices=[*BUNDLED, *UNLABELLED], default=[*BUNDLED, *UNLABELLED])
arguments, more = parser.parse_known_args()
os.environ["STREAMSCOPE_TIME_EVERY"] = "1"  # for slow motion
for name in arguments.only:
    bundled, path = (BUNDLED | UNLABELLED)[name], bundled_path(name)
    options = [*bundled.options.split(), *more, "--trace", str(path)]
    if is_served := "--traffic" in options:
        serve_until_idle(options, path)
    else:
        subprocess.run([*_COMMAND, "generate", bundled.prompt, *options], check=True)
    if is_served or name in UNLABELLED:
        make_smaller(path, keeps_switches=is_served)
