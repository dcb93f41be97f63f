"""`streamscope replay`. It needs no model, torch or Triton, and so works on any system."""

import argparse
from itertools import chain, islice
from time import monotonic

from streamscope.analysis.files import read_gradually
from streamscope.analysis.overall import Figures
from streamscope.analysis.prediction import check_predictable, predicted
from streamscope.analysis.prediction_text import with_prediction
from streamscope.analysis.report import report
from streamscope.analysis.report_text import summary
from streamscope.cli.options import RECORDING_HELP, add_gpu_option
from streamscope.cli.progress import read_with_progress
from streamscope.cli.screen import add_look_options, show_screen
from streamscope.cli.terminal import claim_terminal
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Failed
from streamscope.visualizer.bundled import BUNDLED, find_recording, shown_names

SUMMARY = "play a recording or a profile, compare two, or choose among the bundled ones"
_RECORDS_BEFORE_THE_SCREEN, _SECONDS_BEFORE_THE_SCREEN = 500, 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help=RECORDING_HELP)
    add_gpu_option(parser)
    add_look_options(parser)


def run(arguments: argparse.Namespace) -> Failed | None:
    if arguments.gpu and not arguments.files:
        raise ValueError(f"--gpu needs a recording, as in: streamscope replay default --gpu {arguments.gpu}")
    return replay(arguments.files, arguments, arguments.gpu)


def replay(names: list[str], look: argparse.Namespace, card: str | None = None) -> Failed | None:
    if len(names) > 2:
        raise ValueError(f"replay takes one recording, or two to compare, not {len(names)}")
    paths = [find_recording(name) for name in names]
    if not claim_terminal():
        shelf = [f"{name:<14}{bundled.shows}" for name, bundled in BUNDLED.items()]
        reports = [_figures(read_with_progress(path), card) for path in paths]
        summaries = [summary(each, hides_verdicts=look.hide_verdicts) for each in reports]
        print("\n\n".join(summaries) or "\n".join(shelf))
        return None
    from streamscope.visualizer.scene import Scene

    scenes = [Scene(Recording(), name=name) for name in shown_names(names)]
    readers = [read_gradually(path, each.recording) for path, each in zip(paths, scenes, strict=True)]
    scene = scenes[0] if scenes else Scene(Recording(), name="")
    scene.loading, scene.wanted_card = chain(*readers), card
    until = monotonic() + _SECONDS_BEFORE_THE_SCREEN
    for _ in islice(scene.loading, _RECORDS_BEFORE_THE_SCREEN):  # a wrong file is refused without one
        if monotonic() > until:
            break
    if len(scenes) == 2:
        scene.other, scene.page = scenes[1], "compare"
        scene.playback.is_paused = True
    return show_screen(scene, None, look)


def _figures(recording: Recording, card: str | None) -> Figures:
    """A script's are those that `run` gave."""
    if recording.kind == "script":
        if card:
            check_predictable(recording, card)
        return with_prediction(report(recording, with_steps=False), recording, card)
    return report(predicted(recording, card) if card else recording, with_steps=False)
