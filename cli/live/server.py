"""The engine's process under `serve`: joins the engine, the web, and the screen's commands."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count

from streamscope.cli.live import protocol
from streamscope.cli.live.connection import ScreenConnection
from streamscope.cli.options import RunOptions, ServeOptions
from streamscope.cli.prepare import prepared
from streamscope.common.traffic import TRAFFIC, Visit
from streamscope.llama.model import Model
from streamscope.llama.text.tokenizer import Vocabulary
from streamscope.runtime.errors import DeviceUnavailableError, OutOfDeviceMemoryError
from streamscope.serving.engine import Engine
from streamscope.serving.scheduler import make_scheduler
from streamscope.serving.service import Service
from streamscope.serving.web import Web
from streamscope.tracing.recorder import Sink
from streamscope.tracing.records import CutShort, Record, Refused, Status, Stopped
from streamscope.tutorials.checker.own_scheduler import learners_scheduler
from streamscope.tutorials.checker.substitution import with_learners_kernels

_MOST_UNSENT_BATCHES = 10_000  # a few minutes of work


def serve(options: RunOptions, serving: ServeOptions, screen: ScreenConnection) -> None:
    scheduler = learners_scheduler(serving.scheduler) if serving.scheduler else make_scheduler

    def new_service(options: RunOptions, model: Model, vocabulary: Vocabulary) -> Service:
        model = with_learners_kernels(model, options.kernel, serving.switches)
        engine = Engine(model, _make_scheduler=scheduler, **vars(serving.switches))
        return Service(engine, vocabulary, options.context)

    def log(line: str) -> None:
        send([Status(line)])

    with (
        _never_blocking(screen) as send,
        prepared(
            new_service, options, screen.show_progress, send if serving.is_recorded else None
        ) as service,
    ):
        service.engine.model.device.progress = lambda *_: None  # from now on, a status is a line of the log
        web = Web(service, serving.access, options.model_name, serving.max_waiting, serving.saves_text, log)
        screen.pass_commands_to(lambda each: service.call_soon(partial(_execute, service, options, each)))
        log(protocol.LISTENING)
        with web.serving(socket.socket(fileno=serving.listener)):
            service.run()
        service.tracer.emit(Stopped(service.tracer.now(), "stopped"))


def _execute(service: Service, options: RunOptions, command: protocol.EngineCommand) -> None:
    try:
        match command:
            case protocol.Ask(question):
                service.ask(Visit(0, question, options.max_tokens), may_cut=False)
            case protocol.SendTraffic(name):
                service.send_traffic(TRAFFIC[name].visits if name else None)
            case protocol.Stop():
                service.stop_traffic()
            case protocol.SetEngineSwitches(switches):
                service.switch(switches)
            case protocol.Close():
                service.close()
    except (ValueError, OutOfDeviceMemoryError, DeviceUnavailableError) as refusal:
        service.tracer.emit(Refused(service.tracer.now(), str(refusal)))


@contextmanager
def _never_blocking(screen: ScreenConnection) -> Iterator[Sink]:
    """A screen that is busy or suspended must not hold up a client. So a thread of its own waits for it."""
    numbers, n_sent, has_given_up = count(1), 0, False

    def send_now(number: int, batch: list[Record]) -> None:
        nonlocal n_sent
        screen.send(batch)
        n_sent = number

    def send(batch: list[Record]) -> None:
        nonlocal has_given_up
        if not has_given_up:
            has_given_up = (number := next(numbers)) - n_sent > _MOST_UNSENT_BATCHES
            cut: list[Record] = [CutShort("nothing read the records for too long")]
            sender.submit(send_now, number, cut if has_given_up else batch)

    with ThreadPoolExecutor(1, "sender") as sender:
        yield send
