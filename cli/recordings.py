"""The commands that only read a recording. They need no model, torch or Triton."""

import json
from pathlib import Path

from streamscope.tracing.chrome import write_chrome_trace
from streamscope.tracing.file import is_recording, read_recording
from streamscope.tracing.report import report
from streamscope.tracing.report_text import full_report
from streamscope.visualizer.bundled import find_recording


def print_report(file: str, token: int | None, as_json: bool) -> None:
    figures = report(read_recording(find_recording(file)))
    print(json.dumps(figures) if as_json else full_report(figures, token))


def export(file: str, out: Path, token: int | None, theme: str) -> None:
    is_picture = out.suffix.lower() == ".svg"
    if not is_picture and out.suffix.lower() != ".json":
        raise ValueError(f"cannot tell the format from the name {out}: end it with .json or .svg")
    if not is_picture and token is not None:
        raise ValueError("--token is for an .svg: a .json holds the whole run")
    if is_recording(out):
        raise ValueError(f"{out} is a recording, so it is left alone. Choose another name.")
    recording, svg = read_recording(find_recording(file)), ""
    if is_picture:
        from streamscope.visualizer.stills import screen_still

        svg = screen_still(recording, token, theme)
    try:
        stream = out.open("w", encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot write {out}: {error.strerror}") from None
    with stream:
        stream.write(svg) if is_picture else write_chrome_trace(recording, stream)
