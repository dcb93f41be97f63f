"""`decode` really returns early, and the getters really wait. Shown by order, never by the clock."""

import threading
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from streamscope.llama import Context, forward
from support.checkpoints import load_on, reference_logits, relative_error, some_tokens
from support.devices import ASYNCHRONOUS, held_up, on
from support.recordings import recorded

launches = pytest.mark.parametrize("launch", ["eager", "graph"])


@on(*ASYNCHRONOUS)
@launches
def test_decode_returns_while_the_host_buffer_is_still_stale(device, small, streams, launch):
    ctx = Context(load_on(device, small), launch=launch)
    with mock.patch.object(streams[0], "copy", wraps=streams[0].copy) as copy:
        ctx.decode([5, 6, 7])
    before, (_, host_buffer, _) = ctx.get_logits(), copy.call_args.args
    with held_up(streams[0]):
        ctx.decode([8])
        assert torch.equal(host_buffer.tensor, before)
        assert not streams[0].record().query()
    assert relative_error(ctx.get_logits_ith(-1), reference_logits(small, [5, 6, 7, 8])[-1]) < 1e-4


GETTERS = {
    "get_logits": ({}, ()),
    "get_logits_ith": ({}, (-1,)),
    "get_embeddings": ({"embeddings": True}, ()),
    "get_embeddings_ith": ({"embeddings": True}, (0,)),
    "get_embeddings_seq": ({"embeddings": True, "pooling": "mean"}, (0,)),
}


@on(*ASYNCHRONOUS)
@pytest.mark.parametrize("getter", GETTERS)
def test_a_getter_returns_only_after_the_copy(device, small, streams, getter):
    options, arguments = GETTERS[getter]
    ctx = Context(load_on(device, small), **options)
    ctx.decode([8])
    expected = getattr(ctx, getter)(*arguments)
    ctx.reset()
    ctx.decode([9])  # leaves other numbers in the host buffer
    ctx.synchronize()
    ctx.reset()
    with held_up(streams[0]) as release:
        ctx.decode([8])
        copied = streams[0].record()
        assert not copied.query()
        threading.Timer(0.05, release).start()
        result = getattr(ctx, getter)(*arguments)
        assert copied.query()
    assert torch.equal(result, expected)


@on(*ASYNCHRONOUS)
@launches
def test_the_copy_is_queued_early_and_starts_after_the_last_kernel(device, small, streams, launch):
    with recorded(device) as recording:
        ctx = Context(load_on(device, small), launch=launch)
        with held_up(streams[0]):
            ctx.decode([8])
        ctx.get_logits_ith(-1)
    decode, _, wait = recording.spans_begun()
    (_gate, upload, *kernels, copy), slack = recording.ops_enqueued(), recording.clock_error
    assert (upload.info.kind, kernels[-1].info.name, copy.info.name) == ("upload", "head", "logits")
    assert copy.enqueued < decode.end <= upload.start + slack
    assert max(kernel.end for kernel in kernels) <= copy.start + 2 * slack
    assert copy.end <= wait.end + slack
    assert recording.depth_at(decode.end) == len(recording.ops_enqueued())


@on(*ASYNCHRONOUS)
@launches
def test_batches_in_flight_do_not_overwrite_each_others_tokens(device, small, streams, launch):
    ctx, tokens = Context(load_on(device, small), n_ubatch=2, launch=launch), some_tokens(16)
    with held_up(streams[0]):
        for batch in (tokens[:7], tokens[7:8], tokens[8:9], tokens[9:10]):
            ctx.decode(batch)
        assert not streams[0].record().query()
    for token in tokens[10:]:  # more batches than there are slots
        ctx.decode([token])
    assert relative_error(ctx.get_logits_ith(-1), reference_logits(small, tokens)[-1]) < 1e-4


class TorchOperations(TorchDispatchMode):
    MEMORY_ONLY = frozenset(
        ["alias", "detach", "empty", "lift_fresh", "select", "slice", "split_with_sizes", "view", "zeros"]
    )

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def torch_arithmetic_in_forward_pass(device, small, **options):
    ctx = Context(load_on(device, small), n_ubatch=4, **options)
    batches = [some_tokens(11), [3]]
    with TorchOperations() as operations:
        for batch in batches:
            ctx.decode(batch, outputs=[True] * len(batch))
            ctx.get_embeddings_seq(0) if options.get("pooling") else ctx.get_logits()
    assert operations.seen
    return operations.seen - operations.MEMORY_ONLY - ({"copy_"} if device.kind == "cuda" else set())


@on("cpu", "cuda-double")
@pytest.mark.parametrize(
    "options",
    [{}, {"launch": "graph", "fuse": True, "stages": 2}, {"embeddings": True, "pooling": "mean"}],
    ids=str,
)
def test_no_torch_arithmetic_runs_in_the_forward_pass(device, small, options):
    assert torch_arithmetic_in_forward_pass(device, small, **options) == set()


def test_torch_arithmetic_would_be_noticed(device, small, monkeypatch):
    real_add = forward.add
    monkeypatch.setattr(forward, "add", lambda label, x, delta, tiles: real_add(label, x, delta * 1, tiles))
    assert torch_arithmetic_in_forward_pass(device, small) == {"mul"}
