"""`streamscope report`."""

import argparse
import json

from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report
from streamscope.cli.options import RECORDING_HELP, add_gpu_option
from streamscope.cli.progress import read_with_progress
from streamscope.visualizer.bundled import find_recording

SUMMARY = "say where a recording's time went"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=RECORDING_HELP)
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--token", "--step", type=int, metavar="N", help="one token or step in detail, in place of the means"
    )
    form.add_argument("--json", action="store_true", help="print every figure as one object")
    add_gpu_option(parser)


def run(arguments: argparse.Namespace) -> None:
    figures = report(read_with_progress(find_recording(arguments.file), arguments.gpu))
    print(json.dumps(figures) if arguments.json else full_report(figures, arguments.token))
