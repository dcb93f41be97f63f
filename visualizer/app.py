"""The screen: a function of the records so far and the playhead."""

from collections.abc import AsyncIterator
from time import monotonic
from typing import ClassVar, Protocol

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widgets import Footer

from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Record
from streamscope.visualizer.panel import Panel
from streamscope.visualizer.playback import Playback
from streamscope.visualizer.theme import THEME
from streamscope.visualizer.views import buffer, header, host, narration, queue, text, timeline

_FRAME_S = 1 / 30
# On two cores every frame is time taken from the engine, and would show in its figures.
_FRAME_AT_REAL_TIME_S = 1 / 8
_FRAME_DURING_BURST_S = 1 / 2


class Engine(Protocol):
    def records(self) -> AsyncIterator[Record]: ...

    def allow(self, n_tokens: int | None) -> None:
        """Run until this many tokens are made in all, then hold. None lifts the limit."""


class StreamscopeApp(App[None]):
    TITLE = "streamscope"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "pause", "pause"),
        Binding("plus,equals_sign", "faster", "faster", key_display="+"),
        Binding("minus", "slower", "slower", key_display="-"),
        Binding("r", "real_time", "real time"),
        Binding("left", "skip(-1)", "back"),
        Binding("right", "skip(1)", "next token"),
        Binding("q,ctrl+c", "quit", "quit", key_display="q"),
    ]

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.register_theme(THEME)
        self.theme = THEME.name
        self.recording = Recording()
        self.playback = Playback(self.recording)
        self._engine = engine
        self._allowed: int | None = 0
        self._last_frame = monotonic()
        self._drawn: object = None

    def compose(self) -> ComposeResult:
        playback = self.playback
        yield Panel(header.draw, playback, id="header")
        with Horizontal(id="output"):
            yield Panel(text.draw_text, playback, id="text", classes="boxed")
            yield Panel(text.draw_candidates, playback, id="candidates", classes="boxed")
        with Horizontal(id="sides"):
            with Vertical(id="host-side"):
                yield Panel(host.draw_source, playback, id="host", classes="boxed")
                yield Panel(host.draw_time, playback, id="host-time", classes="boxed")
                yield Panel(buffer.draw, playback, id="buffer", classes="boxed")
            yield Panel(queue.draw, playback, id="queue", classes="boxed")
        yield Panel(timeline.draw, playback, id="timeline", classes="boxed")
        yield Panel(narration.draw, playback, id="narration")
        yield Footer()

    def on_mount(self) -> None:
        self.run_worker(self._receive())
        self.set_interval(_FRAME_S, self._tick)

    async def _receive(self) -> None:
        async for record in self._engine.records():
            self.recording.extend([record])

    def _tick(self) -> None:
        elapsed = monotonic() - self._last_frame
        spared_frame = _FRAME_AT_REAL_TIME_S if self.playback.is_real_time else _FRAME_DURING_BURST_S
        if self._engine_is_working() and elapsed < spared_frame:
            return
        self._last_frame += elapsed
        self.playback.advance(elapsed if self.playback.is_real_time else min(elapsed, 3 * _FRAME_S))
        recording = self.recording
        state = (self.playback.time, recording.horizon, recording.status, recording.failure)
        if state != self._drawn:
            self._drawn = state
            self._redraw()
        self._pace_engine()

    def _engine_is_working(self) -> bool:
        recording = self.recording
        if recording.info is None or recording.stopped or recording.failure:
            return False
        return self._allowed is None or len(recording.tokens) < self._allowed

    def _pace_engine(self) -> None:
        if (allowed := self.playback.tokens_allowed()) != self._allowed:
            self._allowed = allowed
            self._engine.allow(allowed)

    def _redraw(self) -> None:
        for panel in self.query(Panel):
            panel.redraw()

    def action_pause(self) -> None:
        self.playback.is_paused = not self.playback.is_paused
        self._redraw()

    def action_faster(self) -> None:
        self.playback.faster()
        self._redraw()

    def action_slower(self) -> None:
        self.playback.slower()
        self._redraw()

    def action_real_time(self) -> None:
        self.playback.is_real_time = not self.playback.is_real_time
        self._redraw()

    def action_skip(self, n_tokens: int) -> None:
        self.playback.skip(n_tokens)
        self._redraw()
