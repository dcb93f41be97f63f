"""Runs some source with `streamscope run`, and reads its recording."""

import json
import textwrap

from streamscope.analysis.report import report
from support.commands import streamscope
from support.recordings import opened


def run_source(folder, source, *arguments, **environment):
    """The command's result, with `recording`, `overall`, and `line`, which finds the one with a comment."""
    source = textwrap.dedent(source)
    (script := folder / "script.py").write_text(source)
    result = streamscope(
        "run", "--device", "cpu", "--trace", folder / "run.jsonl", script, *arguments, **environment
    )
    result.recording = opened(folder / "run.jsonl")
    result.overall = json.loads(json.dumps(report(result.recording)))["overall"]
    lines = source.splitlines()
    result.line = lambda name: next(
        f"script.py:{n}" for n, line in enumerate(lines, 1) if line.endswith(f"# {name}")
    )
    return result
