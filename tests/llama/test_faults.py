"""A kernel's fault is reported by a later call, and the record says which."""

import subprocess
import sys

import pytest
import torch

from streamscope.analysis.report import report
from streamscope.analysis.report_text import full_report
from streamscope.llama import Context
from streamscope.runtime.errors import KernelFaultError
from support.checkpoints import load_on
from support.devices import held_up, on
from support.generation import chat_on
from support.recordings import recorded


def with_a_stray_load(model):
    """Layer 0's feed-forward norm gets a weight that is too short for its kernel."""
    layer = model.weights.layers[0]
    vars(layer)["ffn_norm"] = layer.ffn_norm[:16]
    return model


@on("cpu-checked")
@pytest.mark.parametrize("options", [{}, {"launch": "graph"}, {"stages": 2, "copy_stream": True}], ids=str)
def test_the_getter_reports_it_and_names_the_kernel(device, small, streams, options):
    with recorded(device) as recording:
        ctx = Context(with_a_stray_load(load_on(device, small)), **options)
        with held_up(streams[0]):
            ctx.decode([5])
        with pytest.raises(
            KernelFaultError, match=r"rmsnorm_kernel \(layer 0 ffn norm\) faulted at rmsnorm.py"
        ):
            ctx.get_logits_ith(-1)
        with pytest.raises(KernelFaultError):  # it is sticky, as on a GPU
            ctx.synchronize()
    fault = report(recording)["fault"]
    assert (fault["reported_by"], fault["faulty_operation"]) == (
        "get_logits_ith > synchronize",
        "layer 0 ffn norm",
    )
    assert fault["enqueued_since"] >= 20
    assert (
        recording.op_before(recording.fault.place).end == recording.tracks[0].ends[-1]
    )  # the rest never ran


@on("cpu-checked")
def test_blocking_launches_report_it_at_the_launch_that_caused_it(device, small):
    with recorded(device) as recording:
        ctx = Context(with_a_stray_load(load_on(device, small)), sync="every-op")
        with pytest.raises(KernelFaultError):
            ctx.decode([5])
    fault = report(recording)["fault"]
    assert (fault["reported_by"], fault["enqueued_since"]) == ("decode > synchronize", 0)


@on("cuda-double")
@pytest.mark.parametrize("launch", ["eager", "graph"])
def test_on_cuda_the_record_has_the_last_operation_known_to_have_finished(device, small, launch):
    with recorded(device) as recording:
        chat = chat_on(device, small, launch=launch)
        answer = iter(chat.ask("Hi"))
        next(answer)
        vars(chat.ctx.model.config)["vocab_size"] = 1 << 30  # so that a wild id gets past the host's check
        with pytest.raises(KernelFaultError, match=r"illegal memory access.*known to have finished is copy"):
            chat.ctx.decode([10**6])
            chat.ctx.get_logits_ith(-1)
    figures = report(recording)
    assert figures["fault"]["reported_by"] == "get_logits_ith > synchronize"
    assert figures["fault"]["last_finished_operation"] in ("copy logits to host", "copy tokens to device")
    assert "A fault was reported by get_logits_ith > synchronize" in full_report(figures)


WILD = """
import ctypes, sys, torch
from streamscope.kernels.embedding import embedding
from streamscope.kernels.tiles import TILES
from streamscope.runtime.devices import open_device
from streamscope.runtime.launch import Label
device = open_device("cpu")
stream, ids = device.stream(), torch.tensor([1 << 58] * 9)
stream.enqueue(device.bind(embedding(Label("wild"), torch.zeros(9, 4), torch.zeros(1, 4), ids, TILES["cpu"])))
try:
    stream.synchronize()
except RuntimeError as error:
    print(error, flush=True)
ctypes.string_at(8)
"""


def test_an_unchecked_kernel_survives_an_illegal_address_and_the_host_still_does_not():
    result = subprocess.run([sys.executable, "-c", WILD], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == (
        "embedding_kernel (wild) faulted at an illegal address\n",
        -11,
    )


def test_an_interrupted_decode_leaves_no_mixed_results(device, small, streams, monkeypatch):
    ctx = Context(load_on(device, small), n_ubatch=2)
    ctx.decode([1, 2, 3, 4], outputs=[True] * 4)
    expected = ctx.get_logits()
    ctx.reset()
    ctx.decode([1, 2])
    with monkeypatch.context() as patch:
        copies = iter([streams[0].copy] * 2)  # the first micro-batch's upload and download
        patch.setattr(streams[0], "copy", lambda *sides, **how: next(copies, interrupt)(*sides, **how))
        with pytest.raises(KeyboardInterrupt):
            ctx.decode([9, 9, 9, 9], outputs=[True] * 4)
    with pytest.raises(RuntimeError, match="call decode first"):
        ctx.get_logits()
    ctx.decode([3, 4], outputs=[True] * 2)
    assert torch.equal(ctx.get_logits(), expected[2:])


def interrupt(*_, **__):
    raise KeyboardInterrupt
