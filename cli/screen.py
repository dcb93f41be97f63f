"""Opens the screen. Textual is imported only now, so that the other commands need not have it."""

import argparse
import sys
from typing import TYPE_CHECKING

from streamscope.tracing.failures import FAILURE
from streamscope.tracing.records import Failed

if TYPE_CHECKING:
    from streamscope.visualizer.live import Live, LiveScript
    from streamscope.visualizer.scene import Scene


def add_look_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("screen").add_argument
    add("--theme", choices=["dark", "light"], default="dark")
    add("--ascii", action="store_true", help="draw with ASCII characters only")
    add("--hide-verdicts", action="store_true", help="for a class: explain nothing until v is pressed")


def wants_ascii(look: argparse.Namespace) -> bool:
    return look.ascii or "utf" not in sys.stdout.encoding.lower()


def show_screen(scene: "Scene", live: "Live | LiveScript | None", look: argparse.Namespace) -> Failed | None:
    from streamscope.visualizer.app import StreamscopeApp

    scene.hides_verdicts = look.hide_verdicts
    app = StreamscopeApp(scene, live, theme=look.theme, is_ascii=wants_ascii(look))
    if refusal := app.run():
        raise refusal
    return Failed("the screen failed, as shown above", FAILURE) if app.return_code else None
