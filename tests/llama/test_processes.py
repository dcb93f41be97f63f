"""A context meets ctrl+c, and fork. Each needs a process of its own."""

import signal
import subprocess
import sys
import time

import pytest

from streamscope.analysis.files import read_recording
from support.devices import full
from support.recordings import opened

PATIENCE_S = 200  # only so that a failure ends

ENDLESS = """
import ctypes, sys
from streamscope.llama import Context, load
from streamscope.runtime.cpu.build import Builder
from streamscope.runtime.cpu.native import Command
from streamscope.tracing.records import OpInfo

SPIN = "void spin(void) { for (volatile int forever = 1; forever;); }"
spin = Command.of(Builder().library("spin", SPIN, lambda: SPIN).spin, (ctypes.c_int * 1)())

def main():
    with Context(load(sys.argv[1], "cpu"), n_ctx=512, trace=sys.argv[2]) as ctx:
        ctx.streams[0].enqueue(ctx.device.operation(OpInfo("kernel", "endless"), spin))
        print("waiting", flush=True)
        exec(sys.argv[3])

main()
"""


@pytest.mark.parametrize(
    "wait",
    [
        "ctx.decode([1]); ctx.get_logits()",
        full("while True: ctx.decode([1])"),
        full("ctx.decode([1]); ctx.close()"),
    ],
)
def test_ctrl_c_ends_any_wait_and_the_recording_is_whole(small, tmp_path, wait):
    command = [sys.executable, "-c", ENDLESS, small, tmp_path / "run", wait]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "waiting\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE_S) == -signal.SIGINT
        finally:
            process.kill()
        assert process.stderr.read().endswith("KeyboardInterrupt\n")
    assert len(read_recording(tmp_path / "run").stops) == 1


FORKING = """
import os, sys, torch
from streamscope.llama import Context, load

model = load(sys.argv[1], "cpu")
ctx = Context(model, n_ctx=50_000, trace=sys.argv[2])  # large enough for torch to start its threads
ctx.decode([1])
expected = ctx.get_logits()
if not (child := os.fork()):
    for call in (lambda: ctx.decode([2]), ctx.get_logits):
        try:
            call()
        except RuntimeError as error:
            print("after fork" in str(error))
    own = Context(model, n_ctx=50_000)
    own.decode([1])
    print(torch.equal(own.get_logits(), expected))
    sys.exit()
print(os.waitpid(child, 0)[1])
ctx.decode([2])
"""


def test_after_fork_the_parents_context_is_an_error_and_a_new_one_works(small, tmp_path):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, small, tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (result.stdout.split(), result.stderr) == (["True", "True", "True", "0"], "")
    assert [len(each) for each in (opened(tmp_path / "run").steps, opened(tmp_path / "run").stops)] == [2, 1]
