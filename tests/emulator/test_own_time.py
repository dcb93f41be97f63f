"""What counts as a script's own time. The script puts in clocks that move only when it says so."""

from bisect import bisect_right

from support.commands import streamscope
from support.recordings import opened

SOURCE = """
import queue, select, threading, time, torch
from streamscope.emulator import operations, tensors
from streamscope.emulator.gpu import gpu
from streamscope.emulator.import_hooks import before
from streamscope.tracing import own_time

class Clocks(threading.local):
    processor = 0
clocks = Clocks()

def work(ns):
    clocks.processor += ns

own_time._clock = lambda: clocks.processor
own_time.OwnTime.overhead = 0
own_time.own_time.__init__()
for ours in [(operations, "parse"), (tensors, "parse_to"), (gpu, "check_usable"), (gpu, "check_work")]:
    before(*ours, lambda *_, **__: work(1000))

library = torch.library.Library("mine", "DEF")
library.define("slow(Tensor x) -> Tensor")
library.impl("slow", lambda x: (work(7), x.clone())[1], "CPU")

def wait_for_thread(its_work):
    def serve():
        while not results.not_empty._waiters:
            time.sleep(0.001)
        its_work()
        results.put(None)
    results = queue.Queue()
    work(1)
    threading._start_new_thread(serve, ())
    results.get()

def collate(items):
    work(50)
    return (host + 1).tolist()

def poll():
    answers = iter([False] * 5 + [True])
    gpu.is_reached = lambda mark: next(answers)
    work(3)
    while not side.query():
        time.sleep(0.001)

x, host = torch.ones(4, device="cuda", requires_grad=True), torch.ones(4)
(side := torch.cuda.Stream()).synchronize()
batches = iter(torch.utils.data.DataLoader(range(6), num_workers=2, collate_fn=collate))
cases = {
    "python": lambda: (work(5), x + x, work(6)),
    "ours": lambda: ((x * x).sum().backward(), host.cuda().to(torch.half).cpu(), x[0].item(), repr(x)),
    "streams": lambda: (side.wait_stream(torch.cuda.current_stream()), side.synchronize()),
    "host tensors": lambda: torch.ops.mine.slow(host),
    "sleep": lambda: time.sleep(0.002),
    "another program": lambda: select.select([], [], [], 0.01),
    "a thread": lambda: wait_for_thread(lambda: time.sleep(0.01)),
    "a thread that uses the device": lambda: wait_for_thread(lambda: (work(40), torch.cuda.synchronize())),
    "polling": poll,
    "a DataLoader": lambda: [next(batches) for _ in range(3)],
}
for name, case in cases.items():
    with torch.cuda.nvtx.range(name):
        case()
"""
EXPECTED = {
    "python": 11,
    "ours": 0,
    "streams": 0,
    "host tensors": 7,
    "sleep": 2_000_000,
    "another program": 0,
    "a thread that uses the device": 1,
    "polling": 3,
    "a DataLoader": 3 * 50 // 2,
}


def test_the_scripts_own_time_is_recorded_and_the_trace_is_the_measured_run(tmp_path):
    (script := tmp_path / "script.py").write_text(SOURCE)
    run = streamscope("run", "--gpu", "t4", "--trace", tmp_path / "run.jsonl", script)
    assert run.returncode == 0 and "predicted for the T4" in run.stdout, run.stderr
    recording = opened(tmp_path / "run.jsonl")
    times, own = recording.host.times, recording.host.own
    marks = {each.name: (each.begin, each.end) for each in recording.host.marks if not each.parent}
    found = {
        name: sum(own[bisect_right(times, begin) : bisect_right(times, end)])
        for name, (begin, end) in marks.items()
    }
    assert found.pop("a thread") >= 10_000_000 and found == EXPECTED
    assert [each.name for each in recording.host.waits].count("a loop around Stream.query") == 1
    assert recording.predicted_for is None
