"""Runs the `streamscope` command as a user would: in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-P", "-m", "streamscope.cli"]
_FOLDERS = [str(Path(__file__).with_name("not_linux")), os.environ.get("PYTHONPATH")]
NOT_LINUX = {"PYTHONPATH": os.pathsep.join(filter(None, _FOLDERS)), "PATH": "", "CC": ""}  # an environment


def streamscope(*arguments, stdin=b"", **environment):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        timeout=280,
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    return result


def assert_refused(result, exit_code, *phrases):
    """A short message with each of these phrases, and no traceback."""
    assert result.returncode == exit_code, result.stderr
    assert result.stderr.startswith("streamscope: "), result.stderr
    assert len(result.stderr.splitlines()) <= 3, result.stderr
    for phrase in phrases:
        assert phrase in result.stderr
