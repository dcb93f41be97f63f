"""An exported page in headless Chromium, with markup in the prompt. The test drives the page's clock."""

import shutil

import pytest
from msgspec.structs import replace

pytest.importorskip("textual")
pytest.importorskip("playwright")

from playwright.sync_api import sync_playwright

from streamscope.analysis.files import read_recording
from streamscope.cli.main import main
from streamscope.tracing import records, wire
from streamscope.visualizer import show
from streamscope.visualizer.bundled import bundled_path
from streamscope.visualizer.export.film import Film
from streamscope.visualizer.export.framing import Framing, scene_of
from streamscope.visualizer.export.svg import to_svg

MARKUP = "</svg></script><img src=x onerror=alert(1)> &amp; $title"
NAME = '"><b>$x.jsonl'
SHAPES = """svg => [...svg.querySelectorAll("rect, path, text")]
    .filter(each => getComputedStyle(each.parentNode).display != "none").map(each => each.outerHTML).sort()"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    header, *lines = bundled_path("default").read_bytes().splitlines(keepends=True)
    changed = (
        replace(each, text=MARKUP) if isinstance(each, records.Asked) else each
        for each in map(wire.decode, lines)
    )
    path = tmp_path_factory.mktemp("player") / NAME
    path.write_bytes(header + wire.encode(changed))
    assert main(["export", str(path), "-o", str(path.with_name("run.html")), "--token", "1-2"]) == 0
    return path


@pytest.fixture
def visit(browser, recording):
    """Any error, dialog or request other than that for the page fails the test."""
    contexts, surprises = [], []

    def open_page(file=None, **options):
        file = file or recording.with_name("run.html")
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, surprises.append)
        page.on("request", lambda request: request.url == file.as_uri() or surprises.append(request))
        if options.get("java_script_enabled", True):
            page.clock.install(time=0)
            page.clock.pause_at(3600)
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert surprises == []


def position(page):
    return int(page.input_value("#scrubber"))


def test_it_plays_pauses_and_steps(visit):
    page = visit()
    page.clock.run_for(1050)
    assert position(page) == 10
    page.keyboard.press("Space")
    page.clock.run_for(1000)
    assert (position(page), page.inner_text("#play")) == (10, "play")

    page.fill("#scrubber", "0")
    for button, place in [
        ("next-phase", "token 1: enqueue"),
        ("next-phase", "token 1: wait"),
        ("next-phase", "token 1: copy"),
        ("next-token", "token 2: copy"),
        ("next-token", "token 2: copy"),
        ("previous-phase", "token 2: wait"),
        ("previous-token", "token 1: wait"),
    ]:
        page.click(f"#{button}")
        assert page.inner_text("#place") == place
    page.keyboard.press(".")
    assert page.inner_text("#place") == "token 1: copy"


@pytest.mark.full
def test_each_frame_is_the_screens_own_picture(visit, recording):
    page, still = visit(), visit()
    film = Film(scene_of([read_recording(recording)], [NAME]), Framing(tokens=(1, 2)), may_move=True)
    for i, picture in reversed([*enumerate(film.pictures())][::13]):
        page.fill("#scrubber", str(i))
        still.evaluate("svg => { document.body.innerHTML = svg }", to_svg(picture))
        assert page.eval_on_selector("svg", SHAPES) == still.eval_on_selector("svg", SHAPES)


def test_markup_stays_text(visit):
    page = visit()
    assert page.title() == f"streamscope: {NAME}, tokens 1 to 2"
    assert "</svg></script><img src=x" in page.text_content("svg")
    assert (page.locator("img, b").count(), page.locator("script").count()) == (0, 1)


@pytest.mark.parametrize(("width", "height"), [(360, 640), (740, 360)])
def test_on_a_phone(visit, width, height):
    page = visit(viewport={"width": width, "height": height}, is_mobile=True, has_touch=True)
    page.tap("#next-phase")
    assert page.inner_text("#place") == "token 1: enqueue"
    (screen,) = page.locator("svg:visible").all()
    assert screen.get_attribute("width") == ("560" if width < height else "920")  # 60 columns, or 100
    for element in [screen, *page.locator("button, input").all()]:
        box = element.bounding_box()
        assert min(box["x"], box["y"]) >= 0 and min(box["width"], box["height"]) >= 44
        assert box["x"] + box["width"] <= width and box["y"] + box["height"] <= height


def test_with_scripts_off_it_shows_the_wait(visit):
    page = visit(java_script_enabled=False)
    assert page.locator("svg").first.locator("text:visible", has_text="only waiting").count() == 1
    assert not page.is_visible("nav")


def test_a_notebooks_frame_plays(visit, recording, tmp_path):
    (tmp_path / "notebook.html").write_text('<meta charset="utf-8">' + show(recording, token=2)._repr_html_())
    player = visit(tmp_path / "notebook.html").frame_locator("iframe")
    player.locator("#scrubber").fill("0")
    player.locator("#next-phase").click()
    assert player.locator("#place").inner_text() == "token 2: enqueue"
