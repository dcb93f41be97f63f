"""What the `cuda` device must get right beyond the contract of every device."""

import gc
import threading
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from streamscope.analysis.files import read_recording
from streamscope.analysis.steps import step
from streamscope.llama import Context, Sampler
from streamscope.runtime.devices import open_device
from streamscope.tracing.records import OpInfo
from streamscope.tracing.track import NEVER
from support import cuda_double as double
from support.checkpoints import load_on, reference_greedy, some_tokens
from support.devices import GPU, download, on, seeded_doubles
from support.generation import answered, chat_on
from support.operations import SIZE, adding, buffer, filled, value_of
from support.recordings import recorded

BOTH = ["cuda-double", GPU]


def during_capture(device, call):
    """Capture a kernel, making this call on the way, and see that the graph works."""
    x, stream = filled(device, 1), device.stream()
    kernel = adding(device, x, x)
    stream.replay(
        device.capture([device.operation(OpInfo("kernel", "both"), lambda: (call(), kernel.executable()))])
    )
    stream.synchronize()
    assert download(device, x).unique().tolist() == [2]


@on(*BOTH)
def test_another_thread_may_ask_an_event_during_a_capture(device):
    event, answers = device.stream().record(), []

    def ask():
        try:
            answers.append(event.query())
        except RuntimeError as error:
            answers.append(error)

    def from_another_thread():
        (thread := threading.Thread(target=ask)).start()
        thread.join()

    during_capture(device, from_another_thread)
    assert answers in ([True], [False])


@on(*BOTH)
def test_no_garbage_is_collected_during_a_capture(device):
    garbage = [device.stream()]
    garbage[0].itself = garbage[0]
    garbage[0].copy("out", buffer(device), filled(device, 1))  # so that freeing the stream waits

    def collect_if_python_might():
        garbage.clear()
        if gc.isenabled():
            gc.collect()

    during_capture(device, collect_if_python_might)
    assert gc.isenabled()


@on(*BOTH)
def test_a_capture_that_fails_says_why_and_spoils_no_other(device):
    with pytest.raises(ZeroDivisionError), warnings.catch_warnings(action="error", category=UserWarning):
        during_capture(device, lambda: 1 / 0)
    assert gc.isenabled()
    during_capture(device, lambda: None)


@on(*BOTH)
def test_a_warm_up_is_over_before_any_stream_begins(device):
    x = filled(device, 1)
    device.warm_up([adding(device, x, x)])
    assert download(device, x).unique().tolist() == [2]


@on(*BOTH)
def test_new_memory_is_not_what_the_callers_torch_work_has_yet_to_write(device):
    source = buffer(device, 7)
    torch.cuda._sleep(200_000_000)
    torch.empty(SIZE, device=device.memory).copy_(source.tensor, non_blocking=True)  # and freed at once
    x = filled(device, 1)
    torch.cuda.synchronize()
    assert download(device, x).unique().tolist() == [1]


@on(*BOTH)
def test_only_a_pinned_buffer_is_pinned(device):
    assert [buffer(device, pinned=each).tensor.is_pinned() for each in (True, False)] == [True, False]


@on("cuda-double")
def test_neither_timing_nor_loading_waits_for_work_however_many_streams_there_are(device):
    x, result = filled(device, 1), buffer(device)
    with recorded(device):
        streams = [device.stream() for _ in range(double.POOL_SIZE)]
        for stream in streams:
            stream.copy("out", result, x)
        device.clock._expires = 0  # as if it had grown old
        streams[0].copy("out", result, filled(device, 1))
        assert value_of(result) == 0
        for stream in streams:
            stream.synchronize()


@on(*BOTH)
def test_a_replay_is_not_given_the_times_of_the_one_before(device):
    x = filled(device, 1)
    with recorded(device) as recording:
        stream, graph = device.stream(), device.capture([adding(device, x, x)])
        stream.replay(graph)
        stream.synchronize()
        device.tracer.flush()
        stream.replay(graph)
        device.tracer.flush()
        stream.synchronize()
    first, second = recording.ops_enqueued()
    assert first.end < second.start
    assert device.timing_note == "times are intervals between CUDA events"


@on(*BOTH)
def test_events_are_used_again_only_once_they_have_been_read(device):
    x = filled(device, 0)
    with recorded(device) as recording:
        stream, kernel = device.stream(), adding(device, x, x)
        for count in (1, 3):
            stream.enqueue(*[kernel] * count)
            stream.synchronize()
            device.tracer.flush()
    assert len({op.end for op in recording.ops_enqueued()} - {NEVER}) == 4


@on("cuda-double")
def test_a_collector_that_falls_behind_causes_no_more_captures(device, monkeypatch):
    x = filled(device, 0)
    with recorded(device) as recording, monkeypatch.context() as patch:
        patch.setattr(device.tracer, "flush", lambda: None)
        stream, graph = device.stream(), device.capture([adding(device, x, x)])
        n_graphs = double.state.n_graphs
        for _ in range(20):
            stream.replay(graph)
            stream.synchronize()
        assert double.state.n_graphs == n_graphs
    assert len(recording.tracks[0].ends) == 20


def assert_timed_by_layer(device, folder):
    assert "per layer" in device.timing_note
    with recorded(device) as recording:
        answer = answered(chat_on(device, folder, max_tokens=5))
    assert answer.tokens == reference_greedy(folder, answer.prompt.ids, 5)
    assert len(recording.tracks[0].ends) == len(recording.tracks[0].ops)
    layer = [op for op in step(recording, 3).ops if op.info.layer == 1]
    per_byte = (layer[-1].end - layer[0].start) / sum(op.info.bytes for op in layer)
    assert [op.duration for op in layer] == pytest.approx([op.info.bytes * per_byte for op in layer], abs=1)


@on("cuda-double")
@pytest.mark.parametrize("failure", ["refused", "lost", "stale"])
def test_where_events_fail_inside_a_graph_it_is_timed_by_layer_and_says_so(device, small, failure):
    double.state.graph_events = failure
    assert_timed_by_layer(device, small)


@on(*BOTH)
def test_timing_by_layer_can_be_asked_for(device, small, monkeypatch):
    monkeypatch.setenv("STREAMSCOPE_GRAPH_TIMING", "layer")
    assert_timed_by_layer(open_device("cuda"), small)
    monkeypatch.setenv("STREAMSCOPE_GRAPH_TIMING", "token")
    with pytest.raises(ValueError, match="must be kernel or layer"):
        open_device("cuda")


@on("cpu", *BOTH, *seeded_doubles(1, 8))
def test_many_batches_in_flight_over_three_streams_give_the_same_bits(device, small):
    model, tokens = load_on(device, small), some_tokens(12)

    def logits(*, waits, **switches):
        ctx = Context(model, n_ctx=12, n_ubatch=2, **switches)
        for token in tokens[:6]:
            ctx.decode([token])
            if waits:
                ctx.synchronize()
        ctx.decode(tokens[6:], outputs=[True] * 6)
        return ctx.get_logits()

    assert torch.equal(logits(waits=False, stages=2, copy_stream=True), logits(waits=True))


@on("cpu", *BOTH, *seeded_doubles(1, 8))
def test_a_token_that_is_fed_back_across_stages_is_the_one_that_was_sampled(device, small, streams):
    ctx = chat_on(device, small, sample="ahead", stages=2, copy_stream=True).ctx
    ctx.decode(prompt := some_tokens(3))
    first = ctx.sampled_token()
    ctx.decode_sampled_token()
    streams[0].synchronize()  # the first stage goes as far as its waits allow
    assert [first.wait(), ctx.sampled_token().wait()] == reference_greedy(small, prompt, 2)


@on("cpu", *BOTH)
def test_the_tokens_of_an_interrupted_batch_are_not_overwritten_before_their_copy(device, small):
    ctx, stream = Context(load_on(device, small)), device.stream()
    uploaded = device.empty((1,), torch.int32)
    with pytest.raises(KeyboardInterrupt), ctx.slots.borrow(stream, stream.synchronize) as slot:
        stream.copy("tokens", uploaded, slot.write([7]))
        raise KeyboardInterrupt
    for _ in range(8):
        with ctx.slots.borrow(stream, stream.synchronize) as later:
            later.write([9])
    stream.synchronize()
    assert download(device, uploaded).tolist() == [7]


@on("cpu", *BOTH)
def test_a_drained_context_has_nothing_in_flight(device, small):
    ctx = Context(load_on(device, small), sampler=Sampler())
    ctx.decode(some_tokens(3))
    ctx.drain()
    assert not ctx.slots.is_busy and ctx.sampled_token()._arrived.query()


@on("cpu", *BOTH)
def test_a_recording_has_the_tokens_that_the_loop_did_not_wait_for(device, small):
    prompt = some_tokens(3)
    with TemporaryDirectory() as folder:  # not a fixture, so that the mutants can run this test
        with Context(load_on(device, small), sampler=Sampler(), trace=Path(folder, "run")) as ctx:
            ctx.decode(prompt)
            for _ in range(5):
                ctx.decode_sampled_token()
            ctx.sampled_token().wait()  # a last pass that nobody reads gives no token
        tokens = [token.id for token in read_recording(Path(folder, "run")).tokens]
    assert tokens == reference_greedy(small, prompt, 6)


@on(*BOTH)
@pytest.mark.parametrize("switches", [{"launch": "eager"}, {}, {"stages": 2, "copy_stream": True}], ids=str)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_enqueueing_passes_torchs_sync_debug_mode(device, small, switches):
    with recorded(device):
        ctx = Context(load_on(device, small), n_ubatch=4, **switches)
        torch.cuda.set_sync_debug_mode("error")
        try:
            ctx.decode(some_tokens(7), outputs=[True] * 7)
            ctx.decode([5])
            with pytest.raises(RuntimeError, match="synchronizing"):
                torch.cuda.current_stream().synchronize()  # which shows that the mode is on
        finally:
            torch.cuda.set_sync_debug_mode("default")
        ctx.synchronize()
