"""What opens over the screen: a line of input, the switches, the bundled recordings, and help."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding, BindingType
from textual.command import CommandPalette
from textual.screen import ModalScreen
from textual.widgets import Input

from streamscope.common.switches import EngineSwitches, Switches, SwitchValue, described, flag
from streamscope.common.text import printable
from streamscope.visualizer.bundled import BUNDLED
from streamscope.visualizer.drawing.canvas import Canvas
from streamscope.visualizer.drawing.lines import Line, fit
from streamscope.visualizer.drawing.picture import Button, Picture, Zone, boxed, buttons
from streamscope.visualizer.drawing.wrapping import wrapped
from streamscope.visualizer.input.keys import GROUPS

T = TypeVar("T")

_PICTURES = {code: 0x2400 + code for code in range(0x20)}
_LONGEST_MESSAGE = 100_000

_HELP_NOTES = (
    "Click a queue's row to inspect it. On the timeline click, drag, or scroll.",
    "» decode   ╷ a launch   ▒ a wait   ↓ a copy   * sample  ┄ waits for a stream",
    "‖ generation paused  ✗ bad read, race   ! a fault   ? not in the file",
)
_HELP_NOTES_OF_A_SERVER = (
    "A lane has a cell a step: · waiting  █ prompt  ━ decoding  × preempted",
    "D×20 is 20 tokens of request D. A prompt includes the chat template.",
    "A block holds attention's keys and values for some tokens, 16 by default.",
)


class _ClosesOnce(ModalScreen[T]):
    def dismiss(self, result: T | None = None) -> AwaitComplete:
        """Several keys that arrive together may try. The second would close the screen behind this one."""
        return super().dismiss(result) if self.app.screen is self else AwaitComplete()


class Palette(CommandPalette, _ClosesOnce[None]):
    """Textual's search of all commands."""

    def _action_command_list(self, action: str) -> None:
        with suppress(LookupError):  # page up and page down fail in a list that has not been drawn yet
            super()._action_command_list(action)


class Dialog(_ClosesOnce[T | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "close")]

    def action_close(self) -> None:
        self.dismiss(None)


class _Line(Input):
    """One line, which shows a pasted newline or tab as its picture: ␊, ␉."""

    _n_enters = 0

    def on_key(self, event: events.Key) -> None:
        """Some terminals send a paste as keys. Those after an enter get here before the line is submitted."""
        if event.key == "enter":
            self._n_enters += 1
        elif event.is_printable and self._n_enters:
            self.insert_text_at_cursor(_shown("\n" * self._n_enters))
            self._n_enters = 0

    def _on_paste(self, event: events.Paste) -> None:
        event.prevent_default().stop()
        if len(self.value) + len(event.text) > _LONGEST_MESSAGE:
            self.border_subtitle = f"not pasted: a message has at most {_LONGEST_MESSAGE:,} characters"
        else:
            self.replace(_shown(event.text), *self.selection)


def _shown(text: str) -> str:
    return printable(re.sub(r"\r\n?", "\n", text).translate(_PICTURES))  # a terminal sends \r for a newline


class Question(Dialog[str]):
    def __init__(self, title: str, text: str = "") -> None:
        super().__init__()
        self._input = _Line(text)
        self._input.border_title, self._input.border_subtitle = title, "enter, or esc to cancel"

    def compose(self) -> ComposeResult:
        yield self._input

    def on_mount(self) -> None:
        self.set_focus(self._input)  # at once, for the keys that are already waiting

    def on_input_submitted(self, event: Input.Submitted) -> None:
        text = event.value.translate({picture: code for code, picture in _PICTURES.items()})
        self.dismiss(text if text.strip() else None)


class Drawn(Dialog[T]):
    """A dialog that is one picture, with a cursor on one of its rows."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("enter", "accept"),
        Binding("q", "close"),
    ]
    n_rows = 1
    row = 0

    def compose(self) -> ComposeResult:
        yield Canvas(self.draw)

    def draw(self, width: int, height: int) -> Picture:
        raise NotImplementedError

    def action_move(self, by: int) -> None:
        self.row = (self.row + by) % self.n_rows
        self.query_one(Canvas).redraw()

    def action_accept(self) -> None:
        self.dismiss(None)


def _keys(y: int, *keys: tuple[str, str, str]) -> tuple[Line, list[Zone]]:
    row = [Button([(key, "brand bold"), (f" {does}   ", "dim")], action) for key, does, action in keys]
    return buttons(row, y=y)


def _spelled(value: SwitchValue) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value.rstrip("/").rpartition("/")[2][-30:] if isinstance(value, str) else f"{value:g}"


class SwitchBoard(Drawn[tuple[Switches | EngineSwitches, bool]]):
    """It gives the switches, and whether to open the comparison."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "turn(-1)"),
        Binding("right,space", "turn(1)"),
        Binding("4,c", "accept(True)"),
    ]

    def __init__(self, current: Switches | EngineSwitches, first: Switches | EngineSwitches) -> None:
        """Values that the run began with stay on offer, such as its draft model."""
        super().__init__()
        self._current, self._chosen, self._switches = current, dict(vars(current)), described(current)
        self.n_rows = len(self._switches)
        self._values = {
            name: list(dict.fromkeys([*each.offered, getattr(first, name), self._chosen[name]]))
            for name, each in self._switches.items()
        }

    def on_mount(self) -> None:
        self.query_one(Canvas).styles.height = self.n_rows + 7

    def _outcome(self) -> Switches | EngineSwitches | str:
        try:
            return replace(self._current, **self._chosen)
        except ValueError as refusal:
            return str(refusal)

    def draw(self, width: int, height: int) -> Picture:
        lines: list[Line] = []
        zones: list[Zone] = []
        n_shown = max(1, height - 7)
        first = max(0, self.row + 1 - n_shown)
        for y, name in enumerate(list(self._values)[first : first + n_shown]):
            line, row_zones = buttons(self._buttons(first + y, name), y=y)
            lines.append(line)
            zones += row_zones
        lines += [[], *(wrapped(self._remark(), width - 4) + [[]] * 3)[:3]]
        keys, key_zones = _keys(
            len(lines),
            ("↑↓←→", "choose", ""),
            ("enter", "apply", "accept"),
            ("4", "apply and compare", "accept(True)"),
            ("esc", "cancel", "close"),
        )
        note = "for the next tokens; an ended answer is made again"
        if isinstance(self._current, EngineSwitches):
            note = "the cache starts empty; demo traffic is sent again"
        return boxed([*lines, keys], width, height, "Switches", note, zones=zones + key_zones)

    def _buttons(self, y: int, name: str) -> list[Button]:
        mark, style = ("▶", "strong") if y == self.row else (" ", "plain")
        row = [Button([(f"{mark} {flag(name):<15}", style)])]
        for i, value in enumerate(self._values[name]):
            chosen_style = "brand bar bold" if i == 0 else "wait bar bold"  # the first is the default
            style = chosen_style if value == self._chosen[name] else "dim"
            row.append(Button([(f" {_spelled(value)} ", style), (" ", "plain")], f"choose({y}, {i})"))
        return row

    def _remark(self) -> Line:
        if isinstance(refusal := self._outcome(), str):
            return [("Refused: ", "error bold"), (refusal, "plain")]
        meaning = list(self._switches.values())[self.row].meaning
        return [(f"{meaning[0].upper()}{meaning[1:]}.", "plain")]

    def action_choose(self, row: int, index: int) -> None:
        name = list(self._values)[row]
        self.row, self._chosen[name] = row, self._values[name][index % len(self._values[name])]
        self.query_one(Canvas).redraw()

    def action_turn(self, by: int) -> None:
        name = list(self._values)[self.row]
        self.action_choose(self.row, self._values[name].index(self._chosen[name]) + by)

    def action_accept(self, compares: bool = False) -> None:
        if not isinstance(outcome := self._outcome(), str):
            self.dismiss((outcome, compares))


class Menu(Drawn[str]):
    """Names to choose from, each with what it shows. With a reason, it is offered because nothing can run."""

    def __init__(self, title: str, choices: dict[str, str], verb: str, reason: str = "") -> None:
        super().__init__()
        self._title, self._choices, self._verb, self._reason = title, choices, verb, reason
        self.n_rows = len(choices)

    def on_mount(self) -> None:
        self.query_one(Canvas).styles.height = self.n_rows + (10 if self._reason else 4)

    def draw(self, width: int, height: int) -> Picture:
        lines: list[Line] = []
        if self._reason:
            lines = wrapped([("Nothing can run here: ", "error bold"), (self._reason, "plain")], width - 4)
            lines = [
                *lines[: max(1, height - self.n_rows - 5)],
                [],
                [("These real runs need no model, no compiler and no network:", "strong")],
            ]
        zones = [Zone(0, len(lines) + i, width - 4, 1, f"pick({i})") for i in range(self.n_rows)]
        for i, (name, shows) in enumerate(self._choices.items()):
            mark, look = ("▶ ", " raised") if i == self.row else ("  ", "")
            lines.append(
                [(mark + fit(name, 14), f"brand bold{look}"), (fit(shows, width - 20), f"plain{look}")]
            )
        lines += [[]] * (height - 3 - len(lines))
        keys, key_zones = _keys(
            len(lines), ("↑↓", "choose", ""), ("enter", self._verb, "accept"), ("esc", "close", "close")
        )
        return boxed([*lines, keys], width, height, self._title, zones=zones + key_zones)

    def action_pick(self, row: int) -> None:
        self.dismiss(list(self._choices)[row])

    def action_accept(self) -> None:
        self.action_pick(self.row)


def shelf(reason: str = "") -> Menu:
    return Menu("Recordings", {name: each.shows for name, each in BUNDLED.items()}, "play", reason)


class Help(Drawn[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("question_mark,f1", "close")]

    def __init__(self, *, is_server: bool) -> None:
        super().__init__()
        self._notes = _HELP_NOTES_OF_A_SERVER if is_server else _HELP_NOTES

    def draw(self, width: int, height: int) -> Picture:
        columns: list[list[Line]] = [[], []]
        half = (width - 4) // 2
        for i, (name, keys) in enumerate(GROUPS.items()):
            columns[i // 2] += [[(fit(name, half), "strong")]]
            rows: list[tuple[str, str]] = []
            for key in keys:
                rows.append(
                    (f"{rows.pop()[0]} {key.shown}", key.with_last)
                    if key.with_last
                    else (key.shown, key.does)
                )
            columns[i // 2] += [
                [(f"{shown:>6} ", "brand bold"), (fit(does, half - 7), "plain")] for shown, does in rows
            ]
        lines = [left + right for left, right in zip(*columns, strict=True)]
        lines += [[(text, "dim")] for text in self._notes]
        note = "ctrl+p lists every command · esc closes"
        return boxed(lines, width, height, "Help", note, zones=[Zone(0, 0, width, height, "close")])
