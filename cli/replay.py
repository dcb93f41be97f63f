"""`streamscope replay`. It needs no model, torch or Triton, and so works on any system."""

import argparse
from itertools import chain, islice

from streamscope.cli.options import RECORDING_HELP
from streamscope.cli.screen import add_look_options, show_screen
from streamscope.cli.terminal import claim_terminal
from streamscope.tracing.file import read_gradually, read_recording
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Failed
from streamscope.tracing.report import report
from streamscope.tracing.report_text import summary
from streamscope.visualizer.bundled import BUNDLED, find_recording

SUMMARY = "play a recording, compare two, or choose among the bundled ones"
_RECORDS_BEFORE_THE_SCREEN = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help=RECORDING_HELP)
    add_look_options(parser)


def run(arguments: argparse.Namespace) -> Failed | None:
    return replay(arguments.files, arguments)


def replay(names: list[str], look: argparse.Namespace) -> Failed | None:
    if len(names) > 2:
        raise ValueError(f"replay takes one recording, or two to compare, not {len(names)}")
    paths = [find_recording(name) for name in names]
    if not claim_terminal():
        shelf = [f"{name:<14}{bundled.shows}" for name, bundled in BUNDLED.items()]
        summaries = [summary(report(read_recording(path), with_tokens=False)) for path in paths]
        print("\n\n".join(summaries) or "\n".join(shelf))
        return None
    from streamscope.visualizer.scene import Scene

    scene, *others = [Scene(Recording(), name=name) for name in names or [""]]
    scene.loading = chain(*map(read_gradually, paths, (each.recording for each in (scene, *others))))
    for _ in islice(scene.loading, _RECORDS_BEFORE_THE_SCREEN):  # a wrong file is refused without one
        pass
    if others:
        scene.other, scene.page, scene.playback.is_paused = others[0], "compare", True
    return show_screen(scene, None, look)
