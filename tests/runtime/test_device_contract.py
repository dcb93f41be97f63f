"""What every device promises. Asynchrony is shown by order, with the stream held up, never by the clock."""

import gc
import weakref

import pytest
import torch

from streamscope.tracing.track import NEVER
from support.devices import ALL, ASYNCHRONOUS, download, held_up, on
from support.operations import SIZE, adding, buffer, filled, value_of
from support.recordings import recorded


@on(*ALL)
def test_operations_run_in_order(device):
    x, result, stream = filled(device, 0), buffer(device), device.stream()
    double, increment = adding(device, x, x), adding(device, x, filled(device, 1))
    stream.copy("in", x, buffer(device, 3))
    stream.enqueue(double, increment, double, double, increment)
    stream.copy("out", result, x)
    stream.enqueue(double)
    stream.synchronize()
    assert value_of(result) == 29


@on(*ASYNCHRONOUS)
def test_enqueueing_returns_before_the_work_runs(device):
    x, result, stream = filled(device, 1), buffer(device, -1), device.stream()
    double = adding(device, x, x)
    with held_up(stream):
        stream.enqueue(double)
        stream.copy("out", result, x)
        event = stream.record()
        assert not event.query()
        assert value_of(result) == -1
    event.synchronize()
    assert event.query()
    assert value_of(result) == 2


@on("interpreter")
def test_the_interpreter_blocks_instead(device):
    x, result, stream = filled(device, 1), buffer(device), device.stream()
    stream.enqueue(adding(device, x, x))
    stream.copy("out", result, x)
    assert value_of(result) == 2
    assert stream.record().query()


@on(*ASYNCHRONOUS)
def test_a_pinned_buffer_is_read_when_its_copy_runs(device):
    x, source, stream = filled(device, 0), buffer(device, 1), device.stream()
    with held_up(stream):
        stream.copy("in", x, source)
        source.tensor.fill_(2)
    stream.synchronize()
    assert download(device, x).unique().tolist() == [2]


@on(*ALL)
def test_a_copy_into_pageable_memory_blocks(device):
    x, result, stream = filled(device, 0), buffer(device, pinned=False), device.stream()
    increment = adding(device, x, filled(device, 1))
    for i in range(1, 6):
        stream.enqueue(*[increment] * 10)
        stream.copy("out", result, x)
        assert value_of(result) == 10 * i


@on(*ALL)
def test_a_blocking_copy_waits_for_the_queue_and_then_for_itself(device):
    x, result = filled(device, 1), buffer(device)
    with recorded(device) as recording:
        stream = device.stream()
        stream.enqueue(adding(device, x, x))
        stream.copy("out", result, x, blocking=True)
        assert value_of(result) == 2
    kernel, copy = recording.ops_enqueued()
    assert kernel.end <= copy.enqueued + recording.clock_error


@on(*ALL)
def test_a_blocking_stream_leaves_nothing_queued(device):
    x, result, stream = filled(device, 4), buffer(device), device.stream()
    stream.is_blocking = True
    stream.copy("out", result, x)
    assert value_of(result) == 4


@on(*ALL)
def test_a_stream_that_is_closed_or_dropped_finishes_its_work(device):
    x, closed, dropped, stream = filled(device, 4), buffer(device), buffer(device), device.stream()
    stream.copy("out", closed, x)
    stream.close()
    assert value_of(closed) == 4
    stream.copy("out", dropped, x)
    del stream
    gc.collect()
    assert value_of(dropped) == 4


@on(*ALL)
def test_what_was_uploaded_is_there_for_every_stream(device):
    for value in range(8):
        uploaded = device.upload(torch.full((SIZE,), float(value)), torch.bfloat16)
        assert download(device, uploaded).unique().tolist() == [value]


@on(*ASYNCHRONOUS)
def test_the_host_can_wait_for_one_event_alone(device):
    x, early, late, stream = filled(device, 1), buffer(device), buffer(device), device.stream()
    stream.copy("early", early, x)
    first = stream.record()
    with held_up(stream):
        stream.copy("late", late, x)
        second = stream.record()
        first.synchronize()
        assert (value_of(early), value_of(late), second.query()) == (1, 0, False)
    stream.synchronize()


@on(*ASYNCHRONOUS)
def test_streams_are_ordered_only_by_events(device):
    x, unordered, ordered = filled(device, 1), buffer(device), buffer(device)
    double, producer, consumer = adding(device, x, x), device.stream(), device.stream()
    with held_up(producer):
        producer.enqueue(double)
        consumer.copy("without waiting", unordered, x)
        consumer.synchronize()
        consumer.wait_event(producer.record())
        consumer.copy("after waiting", ordered, x)
        assert not consumer.record().query()
    consumer.synchronize()
    assert (value_of(unordered), value_of(ordered)) == (1, 2)


@on(*ALL)
def test_a_graph_runs_only_when_replayed_and_reads_memory_afresh(device):
    x, delta, result, stream = filled(device, 0), filled(device, 1), buffer(device), device.stream()
    graph = device.capture([adding(device, x, delta), adding(device, x, x)])
    assert download(device, x).unique().tolist() == [0]
    stream.replay(graph)
    stream.copy("new input", delta, buffer(device, 10))
    stream.replay(graph)
    stream.copy("out", result, x)
    stream.synchronize()
    assert value_of(result) == 24


@on(*ASYNCHRONOUS)
def test_queued_work_keeps_its_memory_alive_until_it_has_run(device):
    x, delta, stream = filled(device, 1), filled(device, 5), device.stream()
    kernel, memory = adding(device, x, delta), weakref.ref(delta)
    with held_up(stream):
        stream.enqueue(kernel)
        del kernel, delta
        gc.collect()
        assert memory() is not None
    stream.synchronize()
    gc.collect()
    assert memory() is None
    assert download(device, x).unique().tolist() == [6]


@on(*ALL)
def test_a_mismatched_copy_is_refused(device):
    stream = device.stream()
    for to in (device.host_buffer((SIZE - 1,), torch.float32), device.host_buffer((SIZE,), torch.int32)):
        with pytest.raises(ValueError, match="alike in size and dtype"):
            stream.copy("out", to, filled(device, 0))


@on(*ALL)
def test_each_operation_is_timed_once_and_in_order(device):
    x = filled(device, 0)
    with recorded(device) as recording:
        stream = device.stream()
        eager = adding(device, x, x, "eager")
        graph = device.capture([adding(device, x, x, "first"), adding(device, x, x, "second")])
        stream.enqueue(eager)
        for _ in range(6):  # more replays in flight than there are captures to time them with
            stream.replay(graph)
        stream.copy("out", buffer(device), x)
        stream.synchronize()
    ops = recording.ops_enqueued(0, NEVER)
    assert [op.info.name for op in ops] == ["eager", *["first", "second"] * 6, "out"]
    assert len({op.end for op in ops} - {NEVER}) == len(ops)
    assert (ops[-1].info.kind, ops[-1].bytes) == ("download", 4 * SIZE)
