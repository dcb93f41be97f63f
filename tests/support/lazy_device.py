"""Runs a script on the least helpful device: `streamscope run lazy_device.py SCRIPT [ARGUMENTS]`.

Nothing runs until it is waited for, and memory that nothing has written is poison.
So a missing wait is never lucky.
"""

import runpy
import sys
import threading
from collections import deque
from pathlib import Path

import torch

from streamscope.emulator import gpu, memory
from streamscope.runtime.cpu.backend import CpuBackend

POISON = 0x7B  # as a float32 it is 1.3e36
lock, backends = threading.RLock(), {}


class LazyBackend(CpuBackend):
    def __init__(self, *args):
        super().__init__(*args)
        self.held, self.n_passed_on, backends[self.ring.value] = deque(), 0, self

    def launch(self, kernel):
        self.held.append((super().launch, kernel))

    def wait_event(self, event):
        self.held.append((self.pass_on_wait, event))

    def pass_on_wait(self, event):
        backends[event.ring.value].pass_on(event.n_commands)
        super().wait_event(event)

    def pass_on(self, n_commands):
        with lock:
            while self.n_passed_on < n_commands:
                self.n_passed_on += 1
                function, argument = self.held.popleft()
                function(argument)

    def wait_for(self, n_commands):
        self.pass_on(n_commands)
        super().wait_for(n_commands)


def poisoned(*args, allocate=memory.allocate, **options):
    tensor = allocate(*args, **options)
    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(POISON)
    return tensor


if __name__ == "__main__":
    gpu.CpuBackend, memory.allocate = LazyBackend, poisoned
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    gpu.gpu.recorder.lines.__init__(Path(sys.argv[0]), lambda *_: None)
    runpy.run_path(sys.argv[0], run_name="__main__")
