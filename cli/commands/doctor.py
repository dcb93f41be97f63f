"""`streamscope doctor`: what works here, and how to fix the rest."""

import argparse
import textwrap

from streamscope.common.paths import shorten_own_paths
from streamscope.common.text import printable
from streamscope.tracing.failures import FAILURE
from streamscope.tracing.records import Failed

SUMMARY = "try `run` and each device, and say what is missing"

_NAME_WIDTH = 13


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> Failed | None:
    from streamscope.cli.checkup import device_names, examine, examine_run, software

    print(f"{software()}\n", flush=True)
    any_works = False
    for name in ["run", *device_names()]:
        finding = examine_run() if name == "run" else examine(name)
        any_works |= finding.works
        print(f"{name:{_NAME_WIDTH}}{'works' if finding.works else 'does not work'}")
        for note in map(shorten_own_paths, finding.notes):
            print(textwrap.indent(textwrap.fill(printable(note), 80 - _NAME_WIDTH), " " * _NAME_WIDTH))
        print(flush=True)
    if not any_works:
        return Failed("nothing can run here. `streamscope replay` still works: it plays recordings.", FAILURE)
    return None
