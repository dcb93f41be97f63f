"""`streamscope export`."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from streamscope.cli.options import RECORDING_HELP
from streamscope.cli.progress import read_with_progress
from streamscope.common.saving import saved_whole
from streamscope.tracing.file import is_profile, is_recording
from streamscope.visualizer.bundled import find_recording
from streamscope.visualizer.export.chrome import chrome_trace

SUMMARY = "convert a recording: to .json for Perfetto, or to .svg for a slide"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=RECORDING_HELP)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="its ending is the format"
    )
    parser.add_argument(
        "--token", "--step", type=int, metavar="N", help="the token or step that an .svg shows"
    )
    parser.add_argument("--theme", choices=["dark", "light"], default="dark")


def run(arguments: argparse.Namespace) -> None:
    out: Path = arguments.output
    is_picture = out.suffix.lower() == ".svg"
    if not is_picture and out.suffix.lower() != ".json":
        raise ValueError(f"cannot tell the format from the name {out}: end it with .json or .svg")
    if not is_picture and arguments.token is not None:
        raise ValueError("--token is for an .svg: a .json holds the whole run")
    source = find_recording(arguments.file)
    if is_recording(out) or is_profile(out) or (out.exists() and source.exists() and out.samefile(source)):
        raise ValueError(f"{out} is a recording, so it is left alone. Choose another name.")
    recording = read_with_progress(source)
    if is_picture:
        from streamscope.visualizer.export.stills import screen_still

        parts: Iterable[str] = [screen_still(recording, arguments.token, arguments.theme)]
    else:
        parts = chrome_trace(recording)
    with saved_whole(out) as file:
        file.writelines(text.encode() for text in parts)
