"""The screen, live or as a replay."""

import sys
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from streamscope.cli.failures import FAILURE, describe
from streamscope.cli.generate import generate_and_explain, trace_file
from streamscope.cli.options import RunOptions
from streamscope.cli.terminal import Terminal, claim_terminal
from streamscope.tracing.file import read_gradually, read_recording
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Failed
from streamscope.tracing.report import report
from streamscope.tracing.report_text import summary
from streamscope.tracing.text import printable
from streamscope.visualizer.bundled import BUNDLED, find_recording

if TYPE_CHECKING:
    from streamscope.visualizer.live import Engine, Live
    from streamscope.visualizer.scene import Scene

_NOT_LINUX = Failed(
    "running a model needs Triton, which exists only for Linux. On Windows, use WSL.", FAILURE
)
_TOKENS_SUMMARISED = 32
_RECORDS_BEFORE_THE_SCREEN = 500


class Look(NamedTuple):
    theme: str = "dark"
    is_ascii: bool = False


def watch(options: RunOptions, look: Look) -> Failed | None:
    if not claim_terminal():
        return _explain(options)
    if sys.platform != "linux":
        return _show_live(None, options, look)
    from streamscope.cli.engine_process import EngineProcess

    # The engine first, so that it loads while Textual is imported.
    with trace_file(options.trace) as trace, EngineProcess(options, trace, Terminal.current()) as engine:
        return _show_live(engine, options, look)


def _explain(options: RunOptions) -> Failed | None:
    try:
        generate_and_explain(options)
    except BrokenPipeError:
        raise
    except Exception as error:
        failure = describe(error)
        offer = "\nThe bundled recordings need none of this: streamscope replay" * (
            failure.exit_code == FAILURE
        )
        return replace(failure, message=failure.message + offer)
    return None


def _show_live(engine: "Engine | None", options: RunOptions, look: Look) -> Failed | None:
    from streamscope.visualizer.live import Live
    from streamscope.visualizer.scene import Scene

    scene = Scene(recording := Recording([] if engine else [_NOT_LINUX]), is_live=True)
    failure = _show(scene, Live(engine, scene, options.switches) if engine else None, look)
    if recording.tokens and recording.questions:  # the screen is gone; leave what it showed
        answer = recording.tokens.between(recording.questions[-1].time, recording.tokens[-1].time + 1)
        print(printable("".join(token.text for token in answer)), end="\n\n")
        recording.forget(max(0, len(recording.steps) - _TOKENS_SUMMARISED))
        print(summary(report(recording, with_tokens=False)))
    return failure or recording.failure


def _show(scene: "Scene", live: "Live | None", look: Look) -> Failed | None:
    from streamscope.visualizer.app import StreamscopeApp

    is_ascii = look.is_ascii or "utf" not in sys.stdout.encoding.lower()
    app = StreamscopeApp(scene, live, theme=look.theme, is_ascii=is_ascii)
    app.run()
    if app.return_value:
        raise app.return_value
    return Failed("the screen failed, as shown above", FAILURE) if app.return_code else None


def replay(names: list[str], look: Look) -> Failed | None:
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
    return _show(scene, None, look)
