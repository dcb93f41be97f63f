"""A script's operations have the bytes, FLOP and dtype that they would have on a GPU."""

import sys

import pytest

from streamscope.analysis.cards import CARDS, duration_on
from support.scripts import run_source

SOURCE = """
    import torch
    from torch import nn
    from torch.nn import functional as F
    from torch.nn.attention import SDPBackend, sdpa_kernel
    torch.set_default_device("cuda")
    x, row, ids = torch.ones(64, 32), torch.ones(32), torch.zeros(4, dtype=torch.long)
    w, half, image, filters = torch.ones(32, 16), x.half(), torch.ones(2, 8, 9, 9), torch.ones(4, 8, 3, 3)
    out, q = torch.empty(0), torch.randn(2, 4, 16, 8, requires_grad=True)
    x + x  # add
    torch.add(x, x, out=out)  # out
    x * row.expand(64, 32)  # broadcast
    x[:8].neg()  # view
    x.t().contiguous()  # transposed
    x.fill_(1)  # fill
    F.embedding(ids, x)  # embedding
    x.index_copy_(0, ids, x[:4].clone())  # scatter
    torch._foreach_mul_([x, row], 1)  # foreach
    x @ w  # float32
    half[:, :30].contiguous() @ half[:30]  # unaligned
    F.conv2d(image, filters, stride=2)  # conv in tf32
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.allow_tf32 = False
    x @ w  # tf32
    F.conv2d(image, filters, stride=2)  # conv in float32
    torch.cuda._sleep(1_980_000)  # sleep
    lstm, steps = nn.LSTM(32, 16), x.view(8, 8, 32)
    lstm(steps)  # lstm
    F.dropout(q, 0.5)  # dropout
    F.rms_norm(q, [8])  # rms_norm
    y = F.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True)  # attention
    torch.autograd.grad(y, q, y)  # attention's backward
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        F.scaled_dot_product_attention(q, q, q)  # only efficient
    with sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(q, q, q, dropout_p=0.1)  # only math
    for n in range(2, 60):
        x[:n].sin()  # growing
"""
X = 64 * 32 * 4
ATTENTION = 4 * 2 * 4 * 16 * 16 * 8


def launched_at(run, name):
    line, spans = run.line(name), run.recording.host.launches
    own = [span for span in spans if span.source == line]
    return [op for op in run.recording.ops_enqueued() if any(s.begin <= op.enqueued <= s.end for s in own)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    result = run_source(tmp_path_factory.mktemp("costs"), SOURCE)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("name", "n_bytes", "pattern"),
    [
        ("add", 3 * X, ""),
        ("out", 3 * X, ""),
        ("broadcast", 2 * X + 128, "irregular"),
        ("view", 2 * X // 8, ""),
        ("transposed", 2 * X, "irregular"),
        ("fill", X, ""),
        ("embedding", 32 + 2 * 4 * 128, "irregular"),
        ("scatter", 32 + 2 * 4 * 128, "irregular"),
        ("foreach", 2 * (X + 128), ""),
        ("float32", X + 32 * 16 * 4 + X // 2, ""),
        ("unaligned", 2 * (64 * 30 + 30 * 32 + 64 * 32), "unaligned"),
    ],
)
def test_an_operation_moves_only_what_it_uses(run, name, n_bytes, pattern):
    op = launched_at(run, name)[-1]
    assert (op.bytes, op.info.pattern) == (n_bytes, pattern)


@pytest.mark.parametrize(
    ("name", "flops", "dtype"),
    [
        ("float32", 2 * 64 * 32 * 16, "float32"),
        ("tf32", 2 * 64 * 32 * 16, "tf32"),
        ("unaligned", 2 * 64 * 30 * 32, "float16"),
        ("conv in tf32", 2 * (2 * 4 * 4 * 4) * (8 * 3 * 3), "tf32"),
        ("conv in float32", 2 * (2 * 4 * 4 * 4) * (8 * 3 * 3), "float32"),
        ("lstm", 2 * 64 * 4 * 16 * (32 + 16), "float32"),
        ("attention", ATTENTION // 2, "float32"),
        ("attention's backward", ATTENTION // 2 * 5 // 2, "float32"),
        ("only efficient", ATTENTION, "float32"),
    ],
)
def test_a_product_has_its_flops_in_the_dtype_that_the_settings_allow(run, name, flops, dtype):
    (op,) = (op for op in launched_at(run, name) if op.info.family != "small")
    assert (op.flops, op.info.dtype) == (flops, dtype)


def test_there_are_as_many_kernels_as_on_cuda(run):
    for name in ("dropout", "rms_norm", "attention", "only efficient"):
        assert [op.info.n_kernels for op in launched_at(run, name)] == [1], name
    assert len(launched_at(run, "only math")) > 5
    assert launched_at(run, "lstm")[-1].info.n_kernels == 2 * 8


def test_sleep_lasts_for_its_cycles(run):
    (op,) = launched_at(run, "sleep")
    assert duration_on(CARDS["h100"], op, "") == pytest.approx(1e6, rel=0.01)


def test_changing_shapes_add_nothing_to_the_table(run):
    ops = launched_at(run, "growing")
    assert [op.bytes for op in ops] == [2 * n * 128 for n in range(2, 60)]
    assert len({op.info for op in ops}) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Triton kernels need Linux")
def test_a_triton_kernel_has_the_bytes_and_flops_that_its_run_shows(tmp_path):
    source = """
        import torch, triton, triton.language as tl

        @triton.jit
        def squares(out, x, n):
            tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
            total = tl.zeros((16, 16), tl.float32)
            for i in range(n):
                a = tl.load(x + 256 * i + tile)
                total = tl.dot(a, a, total)
            tl.store(out + 256 * tl.program_id(0) + tile, total)

        out, x = torch.empty(9999, device="cuda"), torch.ones(9999, device="cuda")
        squares[(2,)](out, x, 3)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            squares[(2,)](out, x, 5)
        graph.replay(), graph.replay()
    """
    ops = [op for op in run_source(tmp_path, source).recording.ops_enqueued() if op.info.name == "squares"]
    assert [(op.bytes, op.flops) for op in ops] == [((n + 2) * 1024, 2 * n * 2 * 16**3) for n in (3, 5, 5)]
    assert {(op.info.dtype, op.info.family) for op in ops} == {("tf32", "product")}
