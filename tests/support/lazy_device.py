"""Runs a script on the least helpful device: `streamscope run lazy_device.py SCRIPT [ARGUMENTS]`.

Nothing runs until it is waited for, and memory that nothing has written is poison.
So a missing wait is never lucky.
"""

import _thread
import runpy
import sys
from collections import deque
from pathlib import Path

import torch

from streamscope.emulator import gpu, memory, queues
from streamscope.emulator.worker import Worker

POISON = 0x7B  # as a float32 it is 1.3e36


class LazyWorker(Worker):
    def __init__(self):
        self.held, self.lock = deque(), _thread.RLock()
        super().__init__()

    def put(self, function):
        self.held.append(function)

    def wait_for(self, n_ops):
        with self.lock:
            while self.n_queued < n_ops:
                self.n_queued += 1
                self._functions.put(self.held.popleft())
        super().wait_for(n_ops)


def poisoned(*args, allocate=memory.allocate, **options):
    tensor = allocate(*args, **options)
    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(POISON)
    return tensor


if __name__ == "__main__":
    queues.Worker, memory.allocate = LazyWorker, poisoned
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    gpu.gpu.recorder.lines.__init__(Path(sys.argv[0]), lambda *_: None)
    runpy.run_path(sys.argv[0], run_name="__main__")
