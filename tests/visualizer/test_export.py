"""`export` and `show`: each format holds what the screen draws. test_player.py has the page in a browser."""

import json
import subprocess
import sys
from itertools import groupby
from xml.etree import ElementTree

import pytest

pytest.importorskip("textual")

from streamscope.cli.main import main
from streamscope.visualizer import show
from streamscope.visualizer.bundled import bundled_path
from streamscope.visualizer.export import film as film_module
from streamscope.visualizer.export import raster
from streamscope.visualizer.export.film import Film
from streamscope.visualizer.export.framing import MOMENTS, Framing, scene_of
from streamscope.visualizer.scene import PAGES
from support import ROOT
from support.recordings import opened
from support.screens import SAMPLE, text_of


def film_of(*names, may_move=True, **choices):
    scene = scene_of([opened(bundled_path(name)) for name in names], names)
    return Film(scene, Framing(**choices), may_move=may_move)


def texts(film):
    return ["\n".join(text_of(picture)) for picture in film.pictures()]


@pytest.fixture
def export(tmp_path):
    def run(words, ending):
        path = tmp_path / f"out{ending}"
        assert main(["export", *words.split(), "-o", str(path)]) == 0
        return path

    return run


def svg_text(path):
    return " ".join(ElementTree.parse(path).getroot().itertext())


def test_a_film_is_the_slow_motion_with_a_landmark_in_each_phase():
    film = film_of("default", tokens=(5, 6))
    assert [(frame.step, frame.phase) for frame in film.frames if frame.is_landmark] == [
        (step, phase) for step in (4, 5) for phase in MOMENTS
    ]
    times = [frame.time for frame in film.frames]
    assert (times == sorted(set(times)), 12 < film.seconds < 16) == (True, True)
    assert all(
        f"Timeline: token {frame.step + 1} " in text
        for frame, text in zip(film.frames, texts(film), strict=True)
    )


def test_the_last_token_ends_without_asking_for_a_key():
    assert not any("Press" in text for text in texts(film_of("default", tokens=(24, 24))))


@pytest.mark.parametrize(
    ("at", "phrase"),
    [("enqueue", "puts each kernel"), ("wait", "only waiting"), ("copy", "IN FLIGHT"), ("sample", "READY")],
)
def test_a_moment_is_one_frame_in_any_format(at, phrase):
    (text,) = texts(film_of("default", at=at, tokens=(3, 3)))
    assert phrase in text and "Timeline: token 3 " in text


def test_a_still_does_not_grey_out_the_copy():
    (picture,) = film_of("default", may_move=False, is_timeline=True, at="wait").pictures()
    stream = next(line for line in picture.lines if line[1][0].startswith("stream"))
    assert [style for text, style in stream if text == "↓"] == ["copy bar bold"]


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.parametrize("may_move", [False, True])
def test_every_page_can_be_exported_at_the_size_asked_for(page, may_move):
    names = ["default", "never"] if page == "compare" else ["default"]
    film = film_of(*names, may_move=may_move, page=page, tokens=(4, 5), size=(80, 24))
    assert {(picture.width, len(picture.lines)) for picture in film.pictures()} == {(80, 24)}
    assert (len(film.frames) > 1) == may_move


@pytest.mark.parametrize(
    ("words", "shown", "absent"),
    [
        ("default --timeline --tokens 3-5", ["Timeline: tokens 3 to 5"], ["Host", "▲"]),
        ("default --timeline --at copy", ["▲", "the copy brings"], ["Host"]),
        ("default --page profile", ["What the device did", "matvec"], []),
        ("default --page profile --hide-verdicts", ["synchronize"], ["matvec"]),
        ("default --hide-verdicts", ["What do you think?"], ["Press", "2 inspect", "paused"]),
        ("default --page waits --token 6", ["synchronize: 7."], ["synchronize: 47"]),
        ("default never --token 7", ["--sync never", "Figures", "from token 7"], ["from token 5"]),
        ("default never --timeline", ["default", "--sync never"], ["Figures"]),
    ],
)
def test_the_choices(export, words, shown, absent):
    text = svg_text(export(words, ".svg"))
    assert [each for each in shown + absent if each in text] == shown


def test_a_picture_names_its_recording_but_not_the_folder(export):
    text = svg_text(export(str(SAMPLE), ".svg"))
    assert SAMPLE.name in text and "formats" not in text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("default -o a.mp4", "end it with .html"),
        ("default -o a.html --token 5-3", "backwards"),
        ("default -o a.html --token 20-25", "no token 25"),
        ("default never -o a.svg --token 20", "never has 1 to 16"),
        ("default -o a.svg --token 0", "no token 0"),
        ("default -o a.svg --size 20x10", "from 60x18 to 300x100"),
        ("default -o a.svg --page compare", "name a second recording"),
        ("default never -o a.svg --page profile", "two were given"),
        ("default never -o a.svg --at copy", "no playhead"),
        ("default -o a.svg --timeline --page profile", "cannot go with"),
        ("never -o a.svg --token 1 --at copy", "has no copy phase"),
        ("default -o a.json --page profile", "whole run"),
        ("default never -o a.json", "whole run"),
        ("default -o a.gif --token 1-24", "at most 1,000 frames"),
    ],
)
def test_a_wrong_choice_is_refused_and_writes_nothing(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert (main(["export", *words.split()]), list(tmp_path.iterdir())) == (2, [])
    assert cause in capsys.readouterr().err


def test_a_film_has_a_longest_length(monkeypatch):
    monkeypatch.setattr(film_module, "LONGEST_FILM_S", 60)
    with pytest.raises(ValueError, match="tokens 1 to 24 would play for over"):
        film_of("default", tokens=(1, 24))


def test_a_terminal_that_plays_the_cast_shows_each_frame(export):
    pyte = pytest.importorskip("pyte")
    header, *events = map(
        json.loads, export("default --token 5-6 --size 80x24", ".cast").read_text().splitlines()
    )
    assert (header["version"], header["width"], header["height"]) == (2, 80, 24)
    assert [text for _, kind, text in events if kind == "m"] == ["token 5", "token 6"]
    terminal, seen = pyte.Screen(80, 24), []
    stream = pyte.Stream(terminal)
    for _, kind, text in events:
        if kind == "o":
            stream.feed(text)
            seen.append("\n".join(terminal.display))
    film = film_of("default", tokens=(5, 6), size=(80, 24))
    assert seen[1:-1] == texts(film)
    assert events[-1][0] == pytest.approx(film.seconds)


def test_a_gif_plays_the_pngs_of_its_frames(export):
    Image, ImageChops, ImageStat = (
        pytest.importorskip(f"PIL.{name}") for name in ("Image", "ImageChops", "ImageStat")
    )
    words = "default never --size 80x24 --theme light --token "
    with Image.open(export(words + "5-6", ".gif")) as gif:
        assert (gif.n_frames, gif.info["duration"], gif.info["loop"]) == (2, 3000, 0)
        frames = [gif.seek(i) or gif.convert("RGB") for i in range(2)]
    with Image.open(export(words + "6", ".png")) as png:
        assert png.size == (2 * frames[0].width, 2 * frames[0].height)
        last = png.convert("RGB").reduce(2)
    far, near = (max(ImageStat.Stat(ImageChops.difference(each, last)).mean) for each in frames)
    assert near < far / 1.5
    assert len(last.crop((19, 10, 118, 29)).getcolors(10**6)) > 10  # the header's first word has letters


def test_without_the_extra_a_picture_says_what_to_install(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(raster, "find_spec", lambda name: None)
    assert main(["export", "default", "-o", str(tmp_path / "a.png")]) == 1
    assert "pip install '.[pictures]'" in capsys.readouterr().err


def test_exporting_needs_no_torch_and_three_tokens_are_under_a_megabyte(tmp_path):
    code = (
        "import sys; sys.modules.update(torch=None, triton=None, numpy=None); import streamscope.cli.__main__"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", code, "export", "default", "-o", "a.html"], cwd=tmp_path, text=True
    )
    assert "tokens 1 to 3" in said
    assert (tmp_path / "a.html").stat().st_size < 10**6


def test_show_plays_and_also_has_a_picture():
    shown = show("default", "never", token=(5, 6))
    assert shown._repr_html_().startswith("<iframe sandbox")
    assert "default and never, tokens 5 to 6" in shown._repr_html_()
    assert "--sync never" in shown._repr_svg_()
    with pytest.raises(ValueError, match="page must be one of"):
        show("default", page="flames")
    with pytest.raises(ValueError, match="token must be a whole number"):
        show("default", token="5-6")


def test_the_readmes_picture_is_what_its_command_makes_now():
    Image = pytest.importorskip("PIL.Image")
    assert "streamscope export default -o docs/two-tokens.gif --token 5-6" in (ROOT / "Makefile").read_text()
    film, durations = film_of("default", tokens=(5, 6)), []
    with Image.open(ROOT / "docs/two-tokens.gif") as gif:
        for i in range(gif.n_frames):
            gif.seek(i)
            durations.append(gif.info["duration"])
    assert sum(durations) == round(1000 * film.seconds)
    assert len(durations) >= len(list(groupby(texts(film)))) > 50
