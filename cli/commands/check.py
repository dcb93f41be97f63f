"""`streamscope check`: tests a learner's kernel."""

import argparse
from functools import partial

from streamscope.tracing.failures import FAILURE
from streamscope.tracing.records import Failed

SUMMARY = "test your kernel for a lesson's exercise, and time it beside ours"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a starter that you have filled in, under any name")
    parser.add_argument(
        "--device",
        default="auto",
        metavar="auto|cuda[:N]|cpu|interpreter",
        help="auto is cuda if there is a GPU; cpu then goes first, to check the bounds",
    )


def run(arguments: argparse.Namespace) -> Failed | None:
    from streamscope.runtime.devices import open_device
    from streamscope.tutorials.checker.answers import read_answers
    from streamscope.tutorials.checker.correctness import check
    from streamscope.tutorials.checker.trial import WrongAnswerError

    answers, device = read_answers(arguments.file), open_device(arguments.device)
    try:
        for answer in answers:
            check(answer, device, partial(print, flush=True))
    except WrongAnswerError as mistake:
        return Failed(str(mistake), FAILURE)
    print("Passed.")
    return None
