"""The engine's process under `watch`: answers each question, and holds or switches when told to."""

from streamscope.cli.live.connection import ScreenConnection
from streamscope.cli.live.protocol import Ask, EngineCommand, SetSwitches, Stop
from streamscope.llama.chat import Chat
from streamscope.llama.generation import Generation
from streamscope.runtime.errors import DeviceUnavailableError, OutOfDeviceMemoryError
from streamscope.tracing.records import Refused


class Conversation:
    """The engine's main loop."""

    def __init__(self, chat: Chat, screen: ScreenConnection, prompt: str) -> None:
        self._chat, self._screen, self._tracer = chat, screen, chat.ctx.device.tracer
        self._ask: Ask | None = Ask(prompt, afresh=False)  # the question to answer next
        self._has_switched = False  # since the answer ended
        self._n_tokens = 0  # of all the answers

    def run(self) -> None:
        while True:
            with self._tracer.holding():
                while self._ask is None and not self._has_switched:
                    self._execute(self._screen.next_commands(n_tokens=None))
                self._execute_until_allowed()
                answer = self._begin_answer()  # tokenizing is no part of any token's time
            if answer:
                self._generate(answer)

    def _begin_answer(self) -> Generation | None:
        ask, self._ask, self._has_switched = self._ask, None, False
        try:
            return self._chat.ask(ask.question, afresh=ask.afresh) if ask else self._chat.repeat()
        except ValueError as refusal:
            self._refuse(refusal)
            return None

    def _generate(self, answer: Generation) -> None:
        before = self._n_tokens
        answer.will_pause_after = lambda n_tokens: self._screen.wants_pause_after(before + n_tokens)
        self._tracer.is_in_burst = self._screen.is_in_slow_motion
        for _ in answer:
            self._n_tokens = before + len(answer.tokens)
            # Slow motion stretches the playback, never the work: full speed, then a hold between tokens.
            if not answer.stop and self._screen.wants_pause_after(self._n_tokens):
                answer.pause()
                with self._tracer.holding():
                    if self._execute_until_allowed(may_stop=True):
                        answer.end("stopped")
                self._has_switched = False
            self._tracer.is_in_burst = self._screen.is_in_slow_motion

    def _execute_until_allowed(self, *, may_stop: bool = False) -> bool:
        """Whether the answer should stop instead."""
        while commands := self._screen.next_commands(self._n_tokens):
            self._execute(commands)
            if may_stop and any(isinstance(command, Stop | Ask) for command in commands):
                return True
        return False

    def _execute(self, commands: list[EngineCommand]) -> None:
        for command in commands:
            match command:
                case Ask():
                    self._ask = command
                case SetSwitches(switches):
                    try:
                        self._chat.switch(switches)
                        self._has_switched = True
                    except (ValueError, OSError, OutOfDeviceMemoryError, DeviceUnavailableError) as refusal:
                        self._refuse(refusal)

    def _refuse(self, refusal: Exception) -> None:
        self._tracer.emit(Refused(self._tracer.now(), str(refusal)))
