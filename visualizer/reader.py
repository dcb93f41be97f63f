"""The lessons in a terminal: their list, and one page. It only reports which key ended it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.widgets import Footer, Markdown, OptionList

from streamscope.visualizer.terminal_app import TerminalApp

_HIDDEN = re.compile(r"<details>\s*<summary>(.*?)</summary>(.*?)</details>", re.DOTALL)


class Page(NamedTuple):
    title: str
    path: Path
    number: int | None = None  # only a lesson has one, and with it a script and a starter
    is_solved: bool = False


class Bookmark(NamedTuple):
    page: int
    revealed: frozenset[str] = frozenset()
    scroll_y: float = 0


class Choice(NamedTuple):
    action: str  # "watch", "run" or "starter"
    bookmark: Bookmark


class Reader(TerminalApp[Choice | None]):
    """The last page is the glossary."""

    TITLE = "streamscope"
    CSS_PATH = "reader.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("v", "choose('watch')", "visualize"),
        Binding("r", "choose('run')", "run"),
        Binding("s", "choose('starter')", "starter"),
        Binding("h", "hint", "hint"),
        Binding("a", "answer", "answer"),
        Binding("g", "glossary", "words"),
        Binding("n", "turn(1)", "next"),
        Binding("p", "turn(-1)", "previous", show=False),
        Binding("escape,l,backspace", "back", "back", key_display="esc"),
        Binding("q,ctrl+c", "quit", "quit", key_display="q"),
    ]

    def __init__(self, pages: Sequence[Page], first: Bookmark | None, *, theme: str, is_ascii: bool) -> None:
        super().__init__(theme=theme, is_ascii=is_ascii)
        self._pages, self._current, self._first = pages, first.page if first else 0, first
        self._revealed: set[str] = set()  # by summary, such as "Hint 1"
        self._was_offered_hints = False
        self._followed: list[tuple[Path, float]] = []  # each link, and where its reader had scrolled to

    def compose(self) -> ComposeResult:
        labels = (
            f"{'✓' if each.is_solved else ' '} {each.number or '':>2}  {each.title}" for each in self._pages
        )
        with Horizontal():
            yield OptionList(*map(Content, labels))
            with VerticalScroll():
                yield Markdown(open_links=False)
        yield Footer(compact=True)

    def on_mount(self) -> None:
        lessons, ticks = self.query_one(OptionList), [each.is_solved for each in self._pages if each.number]
        lessons.border_title = f"Lessons: {sum(ticks)} of {len(ticks)} solved"
        lessons.highlighted = self._current
        if self._first is None:
            self._to_the_list()
        else:
            self.on_option_list_option_selected()

    async def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if event.option_index != event.option_list.highlighted:  # the list has moved on since
            return
        self._current, self._followed = event.option_index, []
        _, revealed, scroll_y = self._first or Bookmark(self._current)
        self._first, self._revealed, self._was_offered_hints = None, set(revealed), False
        await self._show(scroll_y)

    def on_option_list_option_selected(self) -> None:
        self.screen.add_class("reading")
        self.query_one(VerticalScroll).focus()

    def _to_the_list(self) -> None:
        self.screen.remove_class("reading")
        self.query_one(OptionList).focus()

    # The text

    @property
    def _path(self) -> Path:
        return self._followed[-1][0] if self._followed else self._pages[self._current].path

    def _still_hidden(self, *, hints: bool) -> list[str]:
        names = [name for name, _ in _HIDDEN.findall(self._path.read_text("utf-8"))]
        return [name for name in names if name.startswith("Hint") == hints and name not in self._revealed]

    def _folded(self, found: re.Match[str]) -> str:
        name, text = found.groups()
        if self._followed:
            return f"*{name}: open this lesson from the list.*"
        if name in self._revealed:
            return f"### {name}\n{text}"
        if not name.startswith("Hint"):
            return f"*Press `a` for the {name.lower()}.*"
        return f"*Press `h` for {name.lower()}.*" if name == self._still_hidden(hints=True)[0] else ""

    async def _show(self, scroll_y: float | None = None) -> None:
        path = self._path
        text = path.read_text("utf-8")
        page = (
            _HIDDEN.sub(self._folded, text)
            if path.suffix == ".md"
            else f"# `{path.name}`\n````python\n{text}````"
        )
        await self.query_one(Markdown).update(page)
        self.refresh_bindings()
        if scroll_y is not None:
            self.call_after_refresh(self.query_one(VerticalScroll).scroll_to, y=scroll_y, animate=False)

    async def _reveal(self, name: str) -> None:
        self._revealed.add(name)
        self.on_option_list_option_selected()
        await self._show()
        self.call_after_refresh(self.query_one(Markdown).goto_anchor, name.lower().replace(" ", "-"))

    # Links

    async def on_markdown_link_clicked(self, event: Markdown.LinkClicked) -> None:
        target = (self._path.parent / event.href.partition("#")[0]).resolve()
        if target.suffix in (".md", ".py") and target.is_file():
            await self._follow(target)
        else:
            self.notify(f"This is not in the terminal: {event.href}", markup=False)

    async def _follow(self, path: Path) -> None:
        self._followed.append((path, self.query_one(VerticalScroll).scroll_y))
        self.on_option_list_option_selected()
        await self._show(scroll_y=0)

    # Keys

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        is_lesson = self._pages[self._current].number is not None and not self._followed
        return is_lesson or action not in ("choose", "hint", "answer")

    async def action_glossary(self) -> None:
        if self._path != self._pages[-1].path:
            await self._follow(self._pages[-1].path)

    async def action_back(self) -> None:
        if self._followed:
            await self._show(scroll_y=self._followed.pop()[1])
        else:
            self._to_the_list()

    def action_turn(self, by: int) -> None:
        self.query_one(OptionList).highlighted = (self._current + by) % len(self._pages)

    async def action_hint(self) -> None:
        if hints := self._still_hidden(hints=True):
            await self._reveal(hints[0])
        else:
            self.notify("There are no more hints. Press a for the answer.")

    async def action_answer(self) -> None:
        """The exercise's own is the last on its page. One more press hides all again."""
        answers = self._still_hidden(hints=False)
        if len(answers) == 1 and self._still_hidden(hints=True) and not self._was_offered_hints:
            self._was_offered_hints = True
            self.notify("Try a hint first: press h. Or press a again to see how the exercise is solved.")
        elif answers:
            await self._reveal(answers[0])
        else:
            self._revealed, self._was_offered_hints = set(), False
            await self._show()

    def action_choose(self, action: str) -> None:
        scroll_y = self.query_one(VerticalScroll).scroll_y
        self.exit(Choice(action, Bookmark(self._current, frozenset(self._revealed), scroll_y)))
