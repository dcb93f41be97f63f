"""The bytes and FLOP of a profile's kernels, and their times on a card."""

import json

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from streamscope.analysis.cards import CARDS, card_named, duration_on, share_without_shapes
from streamscope.analysis.files import read_recording
from streamscope.tracing.records import OpInfo
from streamscope.tracing.track import Op
from support.profiles import Profile

PRODUCT = {"Input type": ["c10::BFloat16"] * 2, "Input Dims": [[512, 64], [64, 128]]}
FLOPS = 2 * 512 * 64 * 128


def read(profile, folder):
    (path := folder / "trace.json").write_text(profile.as_text())
    return read_recording(path)


def with_operator(name, args, kernel="gemm"):
    (profile := Profile()).add("cpu_op", name, 0, 20, **args)
    profile.launch(1, 10, 40, kernel)
    return profile


def convolved(function, *shapes, **settings):
    function(*(torch.ones(each, requires_grad=True) for each in shapes), **settings).sum().backward()


@pytest.mark.parametrize(
    "work",
    [
        lambda: functional.linear(torch.ones(3, 5, 7), torch.ones(11, 7), torch.ones(11)),
        lambda: torch.ones(3, 5, 7) @ torch.ones(3, 7, 2),
        lambda: convolved(functional.conv2d, (2, 4, 9, 12), (6, 4, 3, 3), stride=2, padding=1, dilation=2),
        lambda: convolved(functional.conv1d, (2, 4, 9), (6, 4, 5)),
        lambda: convolved(functional.conv_transpose2d, (2, 4, 5, 5), (4, 6, 4, 4), stride=2),
        lambda: functional.conv2d(torch.ones(2, 4, 9, 9), torch.ones(4, 1, 3, 3), groups=4),
    ],
)
def test_the_flops_from_what_the_profiler_writes_are_those_of_torchs_counter(tmp_path, work):
    with FlopCounterMode(display=False) as counter:
        work()
    with torch.profiler.profile(record_shapes=True) as real:
        work()
    real.export_chrome_trace(str(tmp_path / "cpu.json"))
    profile, names = Profile(), ("addmm", "bmm", "convolution", "convolution_backward")
    for i, event in enumerate(json.loads((tmp_path / "cpu.json").read_text())["traceEvents"]):
        if event["name"].removeprefix("aten::") in names:
            profile.add("cpu_op", event["name"], 100 * i, 100 * i + 20, **event["args"])
            profile.launch(100 * i + 1, 100 * i + 10, 100 * i + 40)
    assert sum(op.flops for op in read(profile, tmp_path).ops_enqueued()) == counter.get_total_flops() > 0


def test_an_operators_kernels_share_its_work_and_one_with_no_launch_is_like_its_twin(tmp_path):
    (profile := Profile()).add("cpu_op", "aten::mm", 100, 120, **PRODUCT)
    profile.work(1, 0, 30, grid=[4, 1, 1])
    profile.work(2, 30, 70, grid=[8, 1, 1])
    profile.work(profile.call("cudaLaunchKernel", 101, 105), 110, 140, grid=[4, 1, 1])
    profile.launch(110, 140, 150, "reduce")
    recording = read(profile, tmp_path)
    ops = recording.ops_enqueued()
    assert [op.flops / FLOPS for op in ops] == pytest.approx([0.75, 0, 0.75, 0.25], abs=1e-4)
    assert (ops[2].info.dtype, share_without_shapes(recording)) == ("bfloat16", 40 / 110)
    assert duration_on(CARDS["t4"], ops[1], "") == 40_000


@pytest.mark.parametrize(("kernel", "dtype"), [("ampere_sgemm", "float32"), ("sm90_gemm_tf32f32", "tf32")])
def test_a_kernels_name_tells_whether_it_used_tf32(tmp_path, kernel, dtype):
    profile = with_operator("aten::mm", PRODUCT | {"Input type": ["float"] * 2}, kernel)
    assert read(profile, tmp_path).ops_enqueued()[0].info.dtype == dtype


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("aten::mm", {}),
        ("vllm::moe_forward", PRODUCT),
        ("aten::convolution", PRODUCT),
        ("aten::mm", PRODUCT | {"Input Dims": [[2**49, 2**49], [2**49, 2**49]]}),
        ("aten::mm", PRODUCT | {"Input Dims": [[-1, "x"], [[]]]}),
        ("aten::mm", PRODUCT | {"Input Dims": "none"}),
    ],
)
def test_shapes_that_are_missing_or_make_no_sense_are_unknown(tmp_path, name, args):
    assert share_without_shapes(read(with_operator(name, args), tmp_path)) == 1


def microseconds(card, n_bytes, flops=0, kind="kernel", **details):
    op = Op(OpInfo(kind, "", **details), 0, 0, 0, 0, 0, 0, 0, 0, n_bytes, flops)
    return duration_on(CARDS[card], op, "bfloat16") / 1000


@pytest.mark.parametrize("card", CARDS)
def test_no_operation_beats_the_published_figures_or_is_far_below_them(card):
    figures = CARDS[card]
    assert 1 < microseconds(card, 10**9) / (1e15 / figures.bandwidth) < 1.5
    assert 1 < microseconds(card, 1, 10**12) / (1e18 / figures.peak("bfloat16")) < 1.5
    assert 1 < microseconds(card, 10**9, kind="upload", memory="pinned") / (1e15 / figures.link) < 1.5
    assert 1 < microseconds(card, 4) < 4


def test_what_makes_an_operation_slower():
    assert microseconds("h100", 0, n_kernels=100) == pytest.approx(100 * microseconds("h100", 0), rel=1e-3)
    assert microseconds("h100", 10**9, kind="copy") == microseconds("h100", 2 * 10**9)
    pinned, pageable = (
        microseconds("a100", 10**9, 0, "upload", memory=each) for each in ("pinned", "pageable")
    )
    assert pageable > 2 * pinned
    t4, a100 = (
        [microseconds(card, 1, 10**12, dtype=each) for each in ("float32", "tf32", "bfloat16", "float16")]
        for card in ("t4", "a100")
    )
    assert t4[0] == t4[1] == t4[2] > 5 * t4[3] and a100[0] > a100[1] > a100[2] == a100[3]


def test_an_unknown_card_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'h200'.*h100, a100, rtx4090, t4"):
        card_named("h200")
