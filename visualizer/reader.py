"""The lessons in a terminal: their list, and one page. It only reports which key ended it."""

import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.widgets import Footer, Markdown, OptionList

from streamscope.visualizer.terminal_app import TerminalApp

_ANSWER = re.compile(r"<details>\s*<summary>(.*?)</summary>(.*?)</details>", re.DOTALL)


class Page(NamedTuple):
    title: str
    text: str
    has_starter: bool


class Choice(NamedTuple):
    action: str  # "watch", "run" or "starter"
    page: int


class Reader(TerminalApp[Choice | None]):
    TITLE = "streamscope"
    CSS_PATH = "reader.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("v", "choose('watch')", "visualize"),
        Binding("r", "choose('run')", "run"),
        Binding("a", "answer", "answer"),
        Binding("s", "choose('starter')", "starter"),
        Binding("n", "turn(1)", "next"),
        Binding("p", "turn(-1)", "back", show=False),
        Binding("escape,l", "list", "lessons", key_display="esc"),
        Binding("q,ctrl+c", "quit", "quit", key_display="q"),
    ]

    def __init__(self, pages: Sequence[Page], first: int | None, *, theme: str, is_ascii: bool) -> None:
        super().__init__(theme=theme, is_ascii=is_ascii)
        self._pages, self._current, self._opens_on_list = pages, first or 0, first is None
        self._shows_answer = False

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield OptionList(*(Content(f"{i:>2}  {page.title}") for i, page in enumerate(self._pages, 1)))
            with VerticalScroll():
                yield Markdown(open_links=False)
        yield Footer()

    def on_mount(self) -> None:
        lessons = self.query_one(OptionList)
        lessons.border_title, lessons.highlighted = "Lessons", self._current
        if self._opens_on_list:
            self.action_list()
        else:
            self.on_option_list_option_selected()

    async def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        self._current, self._shows_answer = event.option_index, False
        await self._show()
        self.query_one(VerticalScroll).scroll_home(animate=False)
        self.refresh_bindings()

    def on_option_list_option_selected(self) -> None:
        self.screen.add_class("reading")
        self.query_one(VerticalScroll).focus()

    async def _show(self) -> None:
        shown = r"**\1**\2" if self._shows_answer else "*Press `a` for the answer.*"
        await self.query_one(Markdown).update(_ANSWER.sub(shown, self._pages[self._current].text))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return parameters != ("starter",) or self._pages[self._current].has_starter

    def action_list(self) -> None:
        self.screen.remove_class("reading")
        self.query_one(OptionList).focus()

    def action_turn(self, by: int) -> None:
        self.query_one(OptionList).highlighted = (self._current + by) % len(self._pages)

    async def action_answer(self) -> None:
        self._shows_answer = not self._shows_answer
        await self._show()
        self.query_one(VerticalScroll).scroll_end(animate=False)

    def action_choose(self, action: str) -> None:
        self.exit(Choice(action, self._current))
