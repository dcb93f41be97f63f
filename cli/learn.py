"""`streamscope learn`."""

import argparse

from streamscope.tracing.records import Failed

SUMMARY = "not built yet"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> Failed | None:
    return Failed("this command is not built yet", 1)
