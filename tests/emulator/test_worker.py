"""A stream's thread: its order, its limit, and what a fault does."""

import threading

from streamscope.emulator.worker import CAPACITY, Worker


def test_only_a_full_queue_holds_the_host_up():
    worker, gate, ran = Worker(), threading.Event(), []
    worker.put(gate.wait)
    for i in range(1, CAPACITY):
        worker.put(lambda i=i: ran.append(i))
    assert (worker.n_queued, worker.n_finished, ran) == (1024, 0, [])
    threading.Timer(0.05, gate.set).start()
    worker.put(lambda: ran.append(CAPACITY))
    assert gate.is_set()
    worker.wait_for(CAPACITY + 1)
    assert ran == list(range(1, CAPACITY + 1))
    times = [time for pair in worker.times for time in pair]
    assert len(times) == 2 * (CAPACITY + 1) and times == sorted(times)


def test_a_fault_ends_its_stream_and_those_that_wait_for_what_follows():
    first, second, ran = Worker(), Worker(), []
    for n_ops in (1, 2):
        second.put(lambda n=n_ops: first.wait_as_event(n))
        second.put(lambda n=n_ops: ran.append(f"after {n}"))
    for function in (lambda: ran.append("good"), lambda: 1 / 0, lambda: ran.append("too late")):
        first.put(function)
    first.wait_for(3), second.wait_for(4)
    assert ran == ["good", "after 1"]
    assert (first.failure.number, type(first.failure.error), second.failure.number) == (
        1,
        ZeroDivisionError,
        2,
    )
