"""Makes the bundled recordings again, on this machine. Arguments are passed on to `streamscope generate`."""

import os
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from streamscope.tracing import wire
from streamscope.tracing.file import HEADER
from streamscope.tracing.records import KernelCode, Switched
from streamscope.visualizer.bundled import BUNDLED, UNLABELLED, bundled_path


def remove_labels(path: Path) -> None:
    records = map(wire.decode, path.read_bytes().splitlines()[1:])
    kept = (each for each in records if not isinstance(each, KernelCode))  # only to keep the file small
    path.write_bytes(
        HEADER + wire.encode(replace(r, switches={}) if isinstance(r, Switched) else r for r in kept)
    )


for name, bundled in (BUNDLED | UNLABELLED).items():
    options = [*bundled.options.split(), *sys.argv[1:], "--trace", str(bundled_path(name))]
    command = [sys.executable, "-P", "-m", "streamscope.cli", "generate", bundled.prompt, *options]
    subprocess.run(command, check=True, env=os.environ | {"STREAMSCOPE_TIME_EVERY": "1"})  # for slow motion
    if name in UNLABELLED:
        remove_labels(bundled_path(name))
