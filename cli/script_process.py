"""The script's process: sets up the GPU or its stand-in, runs the script, and sends its records."""

import atexit
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from streamscope.cli import pipe
from streamscope.cli.imports import large_imports
from streamscope.common.interrupts import INTERRUPTED
from streamscope.common.paths import shorten_own_paths
from streamscope.tracing import records, wire
from streamscope.tracing.failures import describe
from streamscope.tracing.recorder import Sink
from streamscope.tracing.script_lines import is_ours

_MODELLED = "CUDA is modelled on this CPU: the order and the waits are CUDA's, and the durations are not."


class _Tee:
    """Standard output or error, with each write also recorded."""

    def __init__(self, stream: TextIO, record: Callable[[str], None]) -> None:
        self._stream, self._record, self._process = stream, record, os.getpid()

    def write(self, text: str) -> int:
        n_written = self._stream.write(text)
        if os.getpid() == self._process:  # a forked one has no recorder
            self._record(text)
        return n_written

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def run_script(script: str, arguments: list[str]) -> int:
    """As `python script arguments` does. Returns the exit code."""
    sys.argv, module = [script, *arguments], ModuleType("__main__")
    sys.path.insert(0, str(Path(script).resolve().parent))
    module.__file__ = str(Path(script).absolute())
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module  # the second is its name in spawned workers
    try:
        exec(compile(Path(script).read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    except (SystemExit, KeyboardInterrupt):
        raise
    except SyntaxError as error:  # in one piece, so that a recording can tell which lines are source
        print(shorten_own_paths("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exception(error)
        return 1
    return 0


def _tidy_tracebacks() -> None:
    """Hides our frames and shortens paths, in all that the script prints or logs, on any thread."""
    plain, plain_warning = traceback.StackSummary.format_frame_summary, warnings.formatwarning

    def formatted(stack: Any, frame: traceback.FrameSummary, **options: Any) -> str | None:
        if is_ours(frame.filename):
            return None
        place, newline, source = plain(stack, frame, **options).partition("\n")
        return shorten_own_paths(place) + newline + source

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            print(f"Exception in thread {failure.thread and failure.thread.name}:", file=sys.stderr)
            traceback.print_exception(failure.exc_value)

    traceback.StackSummary.format_frame_summary = formatted  # type: ignore[assignment, method-assign]
    threading.excepthook = on_thread_error
    warnings.formatwarning = lambda *parts, **named: shorten_own_paths(plain_warning(*parts, **named))


def _stand_in(script: Path, send: Sink) -> Callable[[bool], None]:
    """Returns what ends the recording, with or without letting the queues empty."""
    from streamscope.emulator.gpu import gpu
    from streamscope.emulator.install import install
    from streamscope.tracing.script_recorder import ScriptRecorder

    recording = ExitStack()
    recorder = recording.enter_context(ScriptRecorder(send, script))
    install(recorder)
    send([gpu.run_info(script.name), records.Note(_MODELLED)])
    sys.stdout, sys.stderr = _Tee(sys.stdout, recorder.printed), _Tee(sys.stderr, recorder.printed)

    def finish(waits: bool) -> None:
        if waits:
            gpu.finish()
        gpu.tidy(is_last=True)
        recorder.emit(records.Stopped(recorder.now(), "stopped"))
        recording.close()

    return finish


def _profiled(script: Path, send: Sink) -> Callable[[bool], None]:
    from torch.profiler import ProfilerActivity, profile

    from streamscope.profiles.events import ProfileError
    from streamscope.profiles.reading import read_profile

    send([records.Status(f"Running {script.name} under torch.profiler")])
    profiler = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], with_stack=True)
    profiler.start()

    def finish(waits: bool) -> None:
        profiler.stop()
        send([records.Status("Reading the profile")])
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(path := Path(folder, script.name)))
            try:
                with path.open("rb") as file:
                    for each in read_profile(path, file):
                        send([] if isinstance(each, float) else [each])
            except ProfileError as error:
                send([records.Failed(f"the profile of {script.name} {str(error).partition('. ')[0]}.", 0)])

    return finish


def main() -> int:
    its_end, device, script, *arguments = sys.argv[1:]
    parent, process, sending = pipe.from_argument(its_end), os.getpid(), threading.Lock()

    def send(batch: list[records.Record]) -> None:
        with sending, suppress(OSError):  # if it has gone, `listen` knows
            parent.send_bytes(wire.encode(batch))

    def listen() -> None:
        with suppress(EOFError, OSError):
            while parent.recv_bytes():
                if sys.platform == "win32":  # where os.kill would end the process
                    signal.raise_signal(signal.SIGINT)
                else:
                    os.kill(process, signal.SIGINT)
        os._exit(INTERRUPTED)  # nobody is watching any more

    threading.Thread(target=listen, name="streamscope", daemon=True).start()
    try:
        send([records.Status("Importing torch")])
        with large_imports():
            import torch
        has_gpu = device != "cpu" and torch.cuda.is_available() and not torch.version.hip
        if device == "cuda" and not has_gpu:
            raise RuntimeError("torch finds no GPU. Leave out --device cuda, or see: streamscope doctor")
        finish = (_profiled if has_gpu else _stand_in)(Path(script), send)
    except Exception as error:
        send([failure := describe(error)])
        return failure.exit_code

    def leave_at_once() -> None:
        """A worker may be in the middle of an operation, which would crash Python's orderly end."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for child in multiprocessing.active_children():
            child.terminate()
        finish(False)
        send([records.CutShort("the script was interrupted")])
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(INTERRUPTED)

    @atexit.register  # so after the script's own threads and exit handlers
    def end() -> None:
        try:
            if os.getpid() == process:
                finish(True)
                send([records.Ended()])
        except KeyboardInterrupt:
            leave_at_once()

    _tidy_tracebacks()
    try:
        return run_script(script, arguments)
    except KeyboardInterrupt:
        leave_at_once()
        raise


if __name__ == "__main__":
    _this = sys.modules[__name__]  # the script takes this module's name, and it must not be freed
    sys.exit(main())
