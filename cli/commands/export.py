"""`streamscope export`."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from streamscope.analysis.files import is_profile
from streamscope.cli.options import RECORDING_HELP, add_gpu_option
from streamscope.cli.progress import ProgressLine, read_with_progress
from streamscope.common.paths import shorten_own_paths
from streamscope.common.saving import saved_whole
from streamscope.common.text import printable
from streamscope.common.units import size
from streamscope.tracing.file import is_recording
from streamscope.tracing.recording import Recording
from streamscope.visualizer.bundled import find_recording, shown_names
from streamscope.visualizer.export.chrome import BEGINNING, chrome_trace
from streamscope.visualizer.export.framing import MOMENTS, Framing, scene_of
from streamscope.visualizer.scene import PAGES

SUMMARY = (
    "share a recording: as .html, .gif or .cast that play, .svg or .png for a slide, or .json for Perfetto"
)
_MOVING, _STILL = (".html", ".gif", ".cast"), (".svg", ".png")
_OUR_OWN_JSON = (BEGINNING, '{"version": 2, "width": ')  # the second is a .cast


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help=RECORDING_HELP)
    add("other", nargs="?", metavar="OTHER", help="a second one, to compare with")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="its ending is the format")
    add(
        "--token",
        "--tokens",
        "--step",
        type=_range,
        metavar="N[-M]",
        help="which tokens, or a profile's steps",
    )
    add("--at", choices=MOMENTS, help="one moment of the token, which does not move")
    add("--page", choices=PAGES, help="default: stream, or compare for two recordings")
    add("--timeline", action="store_true", help="only the timeline")
    add("--size", type=_size, metavar="COLUMNSxROWS", help="default: 100x30 if it moves, or else 150x40")
    add("--theme", choices=["dark", "light"], default="dark")
    add("--hide-verdicts", action="store_true", help="leave out the sentences and the verdicts")
    add_gpu_option(parser)


def _range(text: str) -> tuple[int, int]:
    first, dash, last = text.rpartition("-")
    try:
        return (int(first), int(last)) if first and dash else (int(text), int(text))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"write a number or a range, such as 5 or 2-4, not {text!r}"
        ) from None


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d{1,9})[xX×](\d{1,9})", text)):
        raise argparse.ArgumentTypeError(f"write columns and rows, such as 130x36, not {text!r}")
    return int(found[1]), int(found[2])


def run(arguments: argparse.Namespace) -> None:
    out: Path = arguments.output
    ending, names = (
        out.suffix.lower(),
        [each for each in (arguments.file, arguments.other) if each is not None],
    )
    if ending not in (*_MOVING, *_STILL, ".json"):
        raise ValueError(
            f"cannot tell the format from the name {out}: end it with {', '.join(_MOVING + _STILL)} or .json"
        )
    framing = Framing(arguments.page, arguments.token, arguments.at, arguments.timeline, arguments.size)
    sources = list(map(find_recording, names))
    _check_replaceable(out)
    if ending != ".json":
        _export_the_screen(sources, shown_names(names), framing, arguments)
    elif framing != Framing() or len(names) > 1 or arguments.hide_verdicts:
        raise ValueError(
            "a .json holds one whole run: --token and the other choices are for pictures of the screen"
        )
    else:
        recording = _read(sources[0], arguments.gpu)
        _save(out, (text.encode() for text in chrome_trace(recording)))


def _check_replaceable(out: Path) -> None:
    """Not a recording or a profile, even a damaged one, nor other JSON, such as a model's config."""
    if not out.is_file():
        return
    if is_recording(out) or is_profile(out):
        raise ValueError(f"{out} is a recording or a profile, so it is left alone. Choose another name.")
    with out.open("rb") as file:
        content = file.read(1 << 20)
    text = content.decode(json.detect_encoding(content), errors="replace").lstrip()
    if text.startswith(("{", "[")) and not text.startswith(_OUR_OWN_JSON):
        raise ValueError(f"{out} holds JSON that is no export, so it is left alone. Choose another name.")


def _read(path: Path, card: str | None = None) -> Recording:
    recording = read_with_progress(path, card)
    if cause := recording.cut_because:
        print(printable(f"streamscope: {path.name} is cut short: {cause}."), file=sys.stderr)
    return recording


def _export_the_screen(
    sources: list[Path], names: list[str], framing: Framing, arguments: argparse.Namespace
) -> None:
    from streamscope.visualizer.export import cast, html, raster, svg
    from streamscope.visualizer.export.film import Film

    out, ending = arguments.output, arguments.output.suffix.lower()
    if ending in (".png", ".gif"):
        raster.check_installed()
    scene = scene_of(list(map(_read, sources)), names, arguments.gpu)
    scene.hides_verdicts = arguments.hide_verdicts
    film = Film(scene, framing, may_move=ending in _MOVING)
    writers: dict[str, Callable[[Film, str], bytes]] = {
        ".html": html.to_html,
        ".gif": raster.to_gif,
        ".cast": cast.to_cast,
        ".png": raster.to_png,
        ".svg": lambda film, theme: svg.to_svg(next(film.pictures()), theme).encode(),
    }
    with ProgressLine() as progress:
        film.on_progress = lambda share: progress("Drawing", share)
        content = writers[ending](film, arguments.theme)
    _save(out, [content])
    if film.moves:  # it is only a part of the run, so say which
        print(
            printable(
                f"{shorten_own_paths(str(out))}: {film.title}, {film.seconds:.0f} s, {size(len(content))}"
            )
        )


def _save(path: Path, parts: Iterable[bytes]) -> None:
    with saved_whole(path) as file:
        file.writelines(parts)
