"""Makes sure that ctrl+c ends a command.

Python notices a signal only between two of its own statements, and so never during a call like CUDA's
synchronize. But it also writes the signal's number to a socket at once, where a thread can read it.
"""

import os
import signal
import socket
import threading
import time

INTERRUPTED = 130  # the exit code
_TIME_TO_TIDY_S = 0.7


def exit_soon_after_ctrl_c() -> None:
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach(), warn_on_full_buffer=False)

    def watch() -> None:
        while signal.SIGINT not in reader.recv(64):
            pass
        time.sleep(_TIME_TO_TIDY_S)
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, name="ctrl+c", daemon=True).start()


def take_time_after_ctrl_c() -> None:
    """For a command that handles the signal itself."""
    signal.set_wakeup_fd(-1)
