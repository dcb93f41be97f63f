"""The cuda device's own code without a GPU: compiled for real, and run against the test double."""

import gc
import importlib
import inspect
import pkgutil
import threading
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
import triton

import streamscope.kernels
from streamscope.analysis.overall import overall
from streamscope.cli.options import RunOptions
from streamscope.cli.prepare import new_chat, prepared
from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.common.switches import Switches
from streamscope.kernels import bandwidth
from streamscope.kernels.add import add_kernel
from streamscope.llama import Context
from streamscope.llama.loading.loader import random_model
from streamscope.llama.loading.presets import PRESETS
from streamscope.llama.sampling import Sampler
from streamscope.runtime.devices import open_device
from streamscope.serving import Engine
from streamscope.tracing.recording import Recording
from support import cuda_double as double
from support.checkpoints import reference_greedy
from support.devices import full
from support.generation import answered


def every_kernel():
    modules = pkgutil.iter_modules(streamscope.kernels.__path__, "streamscope.kernels.")
    return {
        name
        for each in modules
        if not each.name.endswith("integer_matmul")  # that is for CPUs
        for name in vars(importlib.import_module(each.name))
        if name.endswith("_kernel")
    }


def only_for_other_models(kernel):
    return kernel.startswith("quantized_") or kernel == "fused_norm_kernel"


@pytest.mark.parametrize(
    ("capability", "is_quantized_qwen"), [(80, False), full(90, False), full(80, True), full(90, True)]
)
def test_every_kernel_compiles_up_front_at_the_real_models_shapes(capability, is_quantized_qwen, monkeypatch):
    with double.cuda_double(capability) as cuda:
        config = replace(PRESETS[DEFAULT_MODEL], n_layers=1)
        model = random_model(config, open_device("cuda"))
        contexts = [
            Context(model, n_ctx=64, embeddings=True, pooling="mean"),
            Context(model, n_ctx=64, fuse=True, sampler=Sampler(1, top_k=5, top_p=0.5)),
        ]
        if is_quantized_qwen:
            qwen = random_model(replace(config, head_norm=True), model.device, quantization="int4")
            contexts.append(Context(qwen, n_ctx=64, fuse=True))
        engine = Engine(model, max_requests=2, step_tokens=32, cache_tokens=128)
        engine.bind_every_shape()
        with monkeypatch.context() as patch:
            patch.setitem(bandwidth._ROWS_AND_PASSES, "cuda", (8, 1))
            assert bandwidth.read_bandwidth(model.device) > 0
        late = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_post_compile_hook", lambda **call: late.append(call["repr"])
        )
        for ctx in contexts:
            for length in (16, 1, 5):
                ctx.decode([1] * length)
            ctx.synchronize()
        with engine:
            engine.generate([[1] * 40, [1] * 5], [2, 4])
    assert model.dtype == torch.bfloat16
    expected = {name for name in every_kernel() if is_quantized_qwen or not only_for_other_models(name)}
    assert {kernel.name for kernel in cuda.compiled.values()} == expected | {"read_memory_kernel"}
    assert {kernel.target.arch for kernel in cuda.compiled.values()} == {capability}
    assert late == []


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("launch", "replays"), [("auto", 11), ("eager", 0)])
def test_generates_the_right_tokens(small, launch, replays, traced, monkeypatch):
    monkeypatch.setitem(bandwidth._ROWS_AND_PASSES, "cuda", (8, 1))
    options = RunOptions(
        "Hello", str(small), switches=Switches(launch=launch), max_tokens=12, ignore_eos=True, context=64
    )
    recording = Recording()
    with (
        double.cuda_double() as cuda,
        prepared(new_chat, options, lambda *_: None, recording.extend if traced else None) as chat,
    ):
        generation = answered(chat, "Hello")
        assert not cuda.default_stream.queue
    n_trials = 2 * traced  # of whether events work inside a graph
    assert (chat.ctx.device.kind, cuda.replays) == ("cuda", replays + n_trials)
    assert cuda.nvtx_ranges[-4:] == ["decode", "get_logits_ith", "synchronize", "sample"]
    assert generation.tokens == reference_greedy(small, generation.prompt.ids, 12)
    if traced:
        assert all(".entry" in code.listings["PTX"] for code in recording.code.values())
        assert len(recording.tracks[0].ends) == len(recording.tracks[0].ops)
        assert overall(recording)["kernels"] > 12 * 24
        assert recording.clock_error > 0


def test_a_gpu_that_is_not_there_is_refused():
    with double.cuda_double(), pytest.raises(ValueError, match="no cuda:3"):
        open_device("cuda:3")


# The double itself: it is worth something only if it is as strict as it claims.


@pytest.fixture
def cuda():
    with double.cuda_double() as cuda:
        yield cuda


def on_device(value):
    return torch.empty(4, device="cuda").copy_(torch.full((4,), float(value)))


def read(tensor):
    return torch.empty(4).copy_(tensor)[0].item()


def test_the_double_has_the_real_signatures():
    def parameters(function):
        return [
            (p.name, p.default)
            for p in inspect.signature(function).parameters.values()
            if p.name not in ("self", "cls")
        ]

    pairs = []
    for name, fake in double.replacements(double.Cuda(80)).items():
        real = getattr(torch.cuda, name)
        if not inspect.isclass(fake):
            pairs.append((fake, real))
            continue
        pairs.append((fake.__new__ if "__new__" in vars(fake) else fake.__init__, real.__new__))
        pairs += [
            (method, getattr(real, key))
            for key, method in vars(fake).items()
            if key[0] != "_" and hasattr(real, key)
        ]
    assert len(pairs) > 20
    for fake, real in pairs:
        shared = min(len(parameters(fake)), len(parameters(real)))  # later versions append options
        assert parameters(fake)[:shared] == parameters(real)[:shared], real


def test_the_current_stream_is_per_thread(cuda):
    seen = []
    with torch.cuda.stream(side := torch.cuda.Stream()):
        thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_stream()))
        thread.start()
        thread.join()
        assert (torch.cuda.current_stream(), seen) == (side, [cuda.default_stream])


def test_a_side_stream_is_not_ordered_with_the_default_one(cuda):
    x = on_device(1)
    add_kernel[(1,)](x, x, 4, BLOCK=4, enable_fp_fusion=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert read(x) == 1
    assert read(x) == 2


def test_an_unrecorded_event_reads_as_complete_and_a_recorded_one_is_held_back(cuda):
    event = torch.cuda.Event()
    assert event.query()
    event.record()
    assert not event.query()
    with pytest.raises(ValueError, match="enable_timing"):
        event.elapsed_time(event)


def test_capture_forbids_waits_and_freezes_scalars(cuda):
    gc.collect()  # an earlier test's stream waits as it is freed, which must not be in these captures
    x, graph, count = on_device(1), torch.cuda.CUDAGraph(), 1
    with pytest.raises(RuntimeError, match="non-default"):
        graph.capture_begin()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        graph.capture_begin()
        add_kernel[(1,)](x, x, count, BLOCK=4, enable_fp_fusion=True)
        graph.capture_end()
        for forbidden in (side.synchronize, side.query, torch.cuda.Event().query, lambda: read(x)):
            (spoiled := torch.cuda.CUDAGraph()).capture_begin()
            with pytest.raises(RuntimeError, match="not permitted during capture"):
                forbidden()
            with pytest.raises(RuntimeError, match="previous error during capture"):
                spoiled.capture_end()
    count = 4
    graph.replay()
    assert torch.empty(4).copy_(x).tolist() == [2, 1, 1, 1]


def test_only_a_pinned_copy_is_asynchronous(cuda):
    x, pinned, pageable = on_device(7), torch.zeros(4, pin_memory=True), torch.zeros(4)
    pinned.copy_(x, non_blocking=True)
    assert (pinned.is_pinned(), pinned[0]) == (True, 0)
    pageable.copy_(x, non_blocking=True)
    assert (pageable[0], pinned[0]) == (7, 7)


def test_the_host_cannot_touch_device_memory(cuda):
    with pytest.raises(RuntimeError, match="touched device memory"):
        on_device(1).sum()


def order_under(seed):
    """In which order two streams' operations run. The second's last five wait for the first's first five."""
    ran = []
    with double.cuda_double(seed=seed):
        first, second, event = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.Event()
        for i in range(10):
            if i == 5:
                event.record(first)
                second.wait_event(event)
            first.put(partial(ran.append, ("first", i)))
            second.put(partial(ran.append, ("second", i)))
        second.synchronize()
        first.synchronize()
    return tuple(ran)


def test_seeds_give_different_orders_that_repeat_and_are_all_legal():
    orders = [order_under(seed) for seed in range(20)]
    assert orders == [order_under(seed) for seed in range(20)]
    assert len(set(orders)) > 5
    for order in orders:
        assert order.index(("first", 4)) < order.index(("second", 5))
        assert sorted(order, key=lambda each: each[0]) == list(product(["first", "second"], range(10)))


def test_streams_come_from_a_pool_for_each_priority(cuda):
    urgent, streams = torch.cuda.Stream(priority=-1), [torch.cuda.Stream() for _ in range(33)]
    assert (streams[32] is streams[0], len(set(streams)), urgent in streams) == (True, 32, False)
