"""Real scripts whose steps and pauses are easy to get wrong. The bounds hold on a machine of any speed."""

import pytest

from streamscope.analysis.files import read_recording
from streamscope.analysis.gains import Gains
from streamscope.analysis.prediction import predicted
from streamscope.analysis.steady import steady
from support.commands import streamscope

MS = 1_000_000
LAYERS = """
layers = [torch.nn.Linear(8, 8).cuda() for _ in range(12)]
for _ in range(5):
    for layer in layers:
        x = (layer(x).relu() * 2).tanh()
"""
INNER_LOOP = """
for _ in range(5):
    for _ in range(48):
        x = x + 1
    x.tolist()
"""
POLLING = """
for _ in range(5):
    torch.cuda._sleep(50_000_000)
    (done := torch.cuda.Event()).record()
    while not done.query():
        pass
    time.sleep(0.04)
"""
PRODUCER = """
def produce():
    for _ in range(5):
        time.sleep(0.04)
        batches.put(torch.ones(8).cuda())

batches = queue.Queue()
threading.Thread(target=produce).start()
for _ in range(5):
    (batches.get() + 1).sum()
"""


def run(tmp_path, source):
    head = "import queue, threading, time, torch\nx = torch.empty(8, device='cuda')\n"
    (script := tmp_path / "script.py").write_text(head + source)
    done = streamscope("run", "--trace", tmp_path / "run.jsonl", script)
    assert done.returncode == 0, done.stderr
    return steady(predicted(read_recording(tmp_path / "run.jsonl"), "h100")), " ".join(done.stdout.split())


@pytest.mark.parametrize("source", [LAYERS, INNER_LOOP], ids=["equal layers", "an inner loop"])
def test_a_step_is_a_turn_of_the_outer_loop(tmp_path, source):
    steps, _ = run(tmp_path, source)
    assert [sum(op.info.kind == "kernel" for op in step.ops) for step in steps.steps] == [48] * 4


def test_polling_is_a_wait_and_a_sleep_is_as_long_on_any_host(tmp_path):
    steps, summary = run(tmp_path, POLLING)
    assert "1 wait in a step" in summary and steps.busy > 20 * MS
    for factor in (0.5, 1.5):
        assert Gains(steps, factor).step == pytest.approx(40 * MS + steps.busy, rel=0.1)


def test_a_thread_waits_for_a_slow_producer(tmp_path):
    steps, summary = run(tmp_path, PRODUCER)
    assert steps.duration == pytest.approx(40 * MS, rel=0.1) and "by sleeping" in summary
