"""The script's process: sets up the GPU or its stand-in, runs the script, and sends its records."""

import atexit
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any, TextIO

from streamscope.cli import pipe
from streamscope.cli.imports import large_imports
from streamscope.common.host_limits import NEEDS_LINUX
from streamscope.common.interrupts import INTERRUPTED
from streamscope.common.paths import shorten_own_paths
from streamscope.tracing import records, wire
from streamscope.tracing.failures import describe
from streamscope.tracing.recorder import Sink
from streamscope.tracing.script_lines import is_ours

_MODELLED = f"{records.MODELLED}, with its order and waits but not its durations."
_TIME_TO_END_S = 5  # for a script's other threads and processes, after --steps has ended its loop
_BLOCKED, _SAVING = {"_shutdown", "join", "wait"}, {"save", "save_file", "save_pretrained", "dump"}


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


def run_script(script: pipe.Script) -> int:
    """As `python script arguments` does, or `python -m`. Returns the exit code."""
    sys.argv, module = ["-m" if script.is_module else script.name, *script.arguments], ModuleType("__main__")
    sys.path.insert(0, str(Path.cwd() if script.is_module else script.path.resolve().parent))
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module  # the second is its name in spawned workers
    try:
        if script.is_module:
            runpy._run_module_as_main(script.name)  # type: ignore[attr-defined]  # what Python itself calls
        else:
            module.__file__ = str(script.path.absolute())
            exec(compile(script.path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    except (SystemExit, KeyboardInterrupt):
        raise
    except SyntaxError as error:  # in one piece, so that a recording can tell which lines are source
        print(shorten_own_paths("".join(traceback.format_exception(error))), end="", file=sys.stderr)
        return 1
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            error.add_note(NEEDS_LINUX)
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

    def show_warning(warning: warnings.WarningMessage) -> None:
        """One from torch's C++ names the Python line that called it, which is ours."""
        if is_ours(warning.filename):
            places = ((frame.f_code.co_filename, n) for frame, n in traceback.walk_stack(sys._getframe()))
            warning.filename, warning.lineno = next(
                (each for each in places if not is_ours(each[0])), ("", 0)
            )
        plain_show(warning)

    plain_show, vars(warnings)["_showwarnmsg"] = vars(warnings)["_showwarnmsg"], show_warning
    traceback.StackSummary.format_frame_summary = formatted  # type: ignore[assignment, method-assign]
    threading.excepthook = on_thread_error
    warnings.formatwarning = lambda *parts, **named: shorten_own_paths(plain_warning(*parts, **named))


def _stand_in(
    script: pipe.Script, send: Sink, count_missing_steps: Callable[[], int]
) -> Callable[[bool], None]:
    """Returns what ends the recording, with or without letting the queues empty."""
    from streamscope.cli import running_tests
    from streamscope.emulator.gpu import gpu
    from streamscope.emulator.install import install
    from streamscope.emulator.step_limit import StepLimit
    from streamscope.tracing.script_recorder import ScriptRecorder

    recording = ExitStack()
    recorder = recording.enter_context(ScriptRecorder(send, script.path))
    install(recorder)
    running_tests.install()
    if script.n_steps:
        StepLimit(script.n_steps, count_missing_steps).install()
    send([gpu.run_info(script.path.name), records.Note(_MODELLED)])
    if not script.runs_tests:  # their output quotes whole tests, which a recording must not hold
        recorder.lines.package = script.name.partition(".")[0] if script.is_module else ""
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


class _Parent:
    """Our end of the pipe. A thread listens."""

    def __init__(self, argument: str) -> None:
        self._pipe, self._sending = pipe.from_argument(argument), threading.Lock()
        self._answers = SimpleQueue[int]()
        threading.Thread(target=self._listen, name="streamscope", daemon=True).start()

    def send(self, batch: list[records.Record]) -> None:
        with self._sending, suppress(OSError):  # if it has gone, `_listen` knows
            self._pipe.send_bytes(wire.encode(batch))

    def count_missing_steps(self) -> int:
        with self._sending:
            self._pipe.send_bytes(pipe.HOW_MANY_MORE)
        return self._answers.get()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while message := self._pipe.recv_bytes():
                if message != pipe.INTERRUPT:
                    self._answers.put(int(message))
                elif sys.platform == "win32":  # where os.kill would end the process
                    signal.raise_signal(signal.SIGINT)
                else:
                    os.kill(os.getpid(), signal.SIGINT)
        os._exit(INTERRUPTED)  # nobody is watching any more


def _wait_until_stuck() -> None:
    """Until the main thread only waits for others, such as one that makes batches, and none of them saves."""
    while True:
        time.sleep(_TIME_TO_END_S)
        calls = {
            thread: {frame.f_code.co_name for frame, _ in traceback.walk_stack(innermost)}
            for thread, innermost in sys._current_frames().items()
        }
        if _BLOCKED & calls.get(threading.main_thread().ident or 0, set()) and not any(
            _SAVING & each for each in calls.values()
        ):
            return


def main() -> int:
    parent, process, ending = _Parent(sys.argv[1]), os.getpid(), threading.RLock()
    script = pipe.Script(*json.loads(sys.argv[2]))._replace(arguments=sys.argv[3:])

    def end(code: int | None = None) -> None:
        """With a code it leaves at once. Python's orderly end would crash a worker that is still busy."""
        if os.getpid() != process:
            return
        with ending:
            try:
                finish(code != INTERRUPTED)
            except KeyboardInterrupt:
                finish(False)
                code = INTERRUPTED
            parent.send([records.CutShort("the script was interrupted") if code else records.Ended()])
            if code is not None:
                for child in multiprocessing.active_children():
                    child.terminate()
                for stream in (sys.stdout, sys.stderr):
                    with suppress(OSError):
                        stream.flush()
                os._exit(code)

    def end_if_stuck() -> None:
        _wait_until_stuck()
        end(0)

    def count_missing_steps() -> int:
        if not (n_missing := parent.count_missing_steps()):
            if was_told.is_set():  # the script caught our SystemExit, and went on
                end(0)
            was_told.set()
            parent.send([records.Note("--steps ended the script.")])
            threading.Thread(target=end_if_stuck, daemon=True).start()
        return n_missing

    was_told = threading.Event()
    try:
        parent.send([records.Status("Importing torch")])
        with large_imports():
            import torch
        if script.device != "cpu" and torch.cuda.is_available() and not torch.version.hip:
            finish = _profiled(script.path, parent.send)
        elif script.device == "cuda":
            raise RuntimeError("torch finds no GPU. Leave out --device cuda, or see: streamscope doctor")
        else:
            finish = _stand_in(script, parent.send, count_missing_steps)
    except Exception as error:
        parent.send([failure := describe(error)])
        return failure.exit_code

    atexit.register(end)  # so it runs after the script's own threads and exit handlers
    _tidy_tracebacks()
    try:
        return run_script(script)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # it may come from both the terminal and our parent
        end(INTERRUPTED)
        raise


if __name__ == "__main__":
    _this = sys.modules[__name__]  # the script takes this module's name, and it must not be freed
    sys.exit(main())
