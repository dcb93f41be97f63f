"""`learn`'s screen: hints, answers, links and ticks."""

import asyncio

import pytest

pytest.importorskip("textual")

from textual.widgets import Markdown

from streamscope.tutorials.catalog import FIRST_PAGE, GLOSSARY, find_lesson
from streamscope.visualizer.reader import Bookmark, Page, Reader

LESSON = find_lesson("hidden_waits")
PAGES = [Page("First", FIRST_PAGE), Page("Lesson", LESSON.file(".md"), 5, True), Page("Words", GLOSSARY)]


def screens_after(*steps, first=Bookmark(1)):  # noqa: B008
    """What is in sight after each key, or each link that is followed."""

    async def drive():
        app, seen = Reader(PAGES, first, theme="dark", is_ascii=False), []
        async with app.run_test(size=(80, 24)) as pilot:
            for step in steps:
                await pilot.pause()
                if "." in step:
                    page = app.query_one(Markdown)
                    page.post_message(Markdown.LinkClicked(page, step))
                else:
                    await pilot.press(step)
                await pilot.pause()
                await pilot.wait_for_scheduled_animations()
                await pilot.pause()
                rows = app.screen._compositor.render_strips()
                seen.append(("\n".join(row.text for row in rows), app.query_one(Markdown).source))
        return seen

    return asyncio.run(drive())


def test_hints_come_one_at_a_time_and_the_solution_last():
    seen = screens_after("h", "h", "a", "a", "a")
    secrets = [*LESSON.hints, "Log the token before", "x.clamp(min=0)"]
    assert [[i for i, each in enumerate(secrets) if each in source] for _, source in seen] == [
        [0],
        [0, 1],
        [0, 1, 3],
        [0, 1, 3],  # it offers the hint that is left
        [0, 1, 3, 4],
    ]
    assert ["Hint 1" in seen[0][0], "Hint 2" in seen[1][0], "Solution" in seen[4][0]] == [True] * 3


def test_the_glossary_and_other_links_open_and_escape_comes_back():
    steps = ["g", "escape", "../glossary.md", "escape", "../examples/hidden_waits.py", "escape", "escape"]
    titles = [
        "Glossary",
        LESSON.title,
        "Glossary",
        LESSON.title,
        "import torch",
        LESSON.title,
        "✓  5  Lesson",
    ]
    assert [
        title for title, (screen, _) in zip(titles, screens_after(*steps), strict=True) if title not in screen
    ] == []


def test_a_diagram_shows_as_it_is_written():
    ((screen, _),) = screens_after("down", first=Bookmark(0))
    assert "│ CPU: a few cores,    │   launches   │ GPU: about a hundred │" in screen


def test_it_opens_again_where_it_was_left():
    async def leave():
        app = Reader(PAGES, Bookmark(1), theme="dark", is_ascii=False)
        async with app.run_test(size=(80, 24)) as pilot:
            await pilot.press("h", "h")
            await pilot.pause()
            await pilot.wait_for_scheduled_animations()
            await pilot.press("s")
        return app.return_value.bookmark

    ((screen, _),) = screens_after("x", first=asyncio.run(leave()))
    assert "Hint 2" in screen


def test_a_long_line_of_code_wraps(tmp_path):
    (page := tmp_path / "page.md").write_text(f"```python\nx = 1  # {'word ' * 18}last\n```")
    ((screen, _),) = screens_after(str(page))
    assert "last" in screen
