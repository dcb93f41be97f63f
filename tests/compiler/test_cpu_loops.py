"""Inside a loop, the cpu compiler reads tensors in place and reuses a `dot`'s accumulator, where it may."""

import pytest
import torch
import triton
import triton.language as tl

from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Label, Launch
from support.devices import on, run


def launch(device, kernel, *args, **constants):
    run(device, Launch(Label("test"), kernel, (1,), args, constants))


def whole_numbers(*shape, dtype=torch.float32):
    """Small enough for every sum to be exact, in any order."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def sum_blocks(out_ptr, x_ptr, n_rows, n_columns, STRIDE: tl.constexpr):
    rows, total = tl.arange(0, 4)[:, None], tl.zeros((4, 16), dtype=tl.float32)
    for start in range(0, STRIDE, 16):
        columns = start + tl.arange(0, 16)[None, :]
        mask = (rows < n_rows) & (columns <= n_columns - 1)
        total += tl.load(x_ptr + rows * STRIDE + columns, mask=mask, other=0.5).to(tl.float32)
    tl.store(out_ptr + rows * 16 + tl.arange(0, 16)[None, :], total)


@on("cpu", "cpu-checked")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("n_rows", "n_columns"), [(4, 48), (4, 47), (4, 32), (3, 48), (2, 17), (0, 0)])
def test_a_block_that_the_mask_cuts_is_padded(device, dtype, n_rows, n_columns):
    x, out, padded = whole_numbers(4, 48, dtype=dtype), torch.zeros(4, 16), torch.full((4, 48), 0.5)
    padded[:n_rows, :n_columns] = x[:n_rows, :n_columns]
    launch(device, sum_blocks, out, x, n_rows, n_columns, STRIDE=48)
    assert out.equal(padded.view(4, 3, 16).sum(1))


@on("cpu-checked")
def test_a_block_that_is_read_in_place_is_still_checked(device):
    with pytest.raises(KernelFaultError, match=r"a load outside x_ptr.*offset 191, and it has 191"):
        launch(device, sum_blocks, torch.zeros(4, 16), torch.zeros(191), 4, 48, STRIDE=48)


@triton.jit
def take_and_clear(out_ptr, x_ptr, count):
    offs, total = tl.arange(0, 16), tl.zeros((16,), dtype=tl.float32)
    for i in range(count):
        x = tl.load(x_ptr + i * 16 + offs)
        tl.store(x_ptr + i * 16 + offs, 0.0)
        total += x
    tl.store(out_ptr + offs, total)


def test_a_load_keeps_its_value_when_the_loop_overwrites_the_memory(device):
    x, out = whole_numbers(3, 16), torch.zeros(16)
    expected = x.sum(0)
    launch(device, take_and_clear, out, x, 3)
    assert out.equal(expected)
    assert not x.any()


@triton.jit
def products(out_ptr, a_ptr, b_ptr, count, M: tl.constexpr, KEEPS_OLD: tl.constexpr):
    offs_a = tl.arange(0, M)[:, None] * 32 + tl.arange(0, 32)[None, :]
    offs_b = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    acc, history = tl.zeros((M, 32), dtype=tl.float32), tl.zeros((M, 32), dtype=tl.float32)
    for i in range(count):
        a, b = tl.load(a_ptr + i * M * 32 + offs_a), tl.load(b_ptr + i * 1024 + offs_b)
        new = tl.dot(a, tl.trans(b), acc, input_precision="ieee")
        history += tl.where(tl.dot(a, b, input_precision="ieee") > 0, 1.0, 0.0)
        if KEEPS_OLD:
            history += acc
        acc = new
    tl.store(out_ptr + offs_a, acc + history)


@pytest.mark.parametrize(
    ("m", "dtype"), [(2, torch.float16), (8, torch.float32), (16, torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("keeps_old", [False, True])
def test_an_accumulator_is_overwritten_only_when_nothing_else_needs_it(device, m, dtype, keeps_old):
    a, b, out = whole_numbers(3, m, 32), whole_numbers(3, 32, 32), torch.zeros(m, 32)
    launch(device, products, out, a.to(dtype), b.to(dtype), 3, M=m, KEEPS_OLD=keeps_old)
    totals = (a @ b.mT).cumsum(0)
    assert out.equal(totals[-1] + (a @ b > 0).sum(0) + keeps_old * totals[:-1].sum(0))


@triton.jit
def sum_down_rows(out_ptr, x_ptr, BATCH: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    batch, columns = tl.arange(0, BATCH)[:, None], tl.arange(0, WIDTH)[None, :]
    total = tl.zeros((BATCH, WIDTH), dtype=tl.float32)
    for i in range(3):
        x = tl.load(x_ptr + (i * BATCH * ROWS + tl.arange(0, BATCH * ROWS))[:, None] * WIDTH + columns)
        total += tl.sum(tl.reshape(x, (BATCH, ROWS, WIDTH)), axis=1)
    tl.store(out_ptr + batch * WIDTH + columns, total)


@pytest.mark.parametrize("shape", [(1, 4, 16), (1, 32, 32), (2, 16, 128), (1, 64, 16)], ids=str)
def test_a_sum_down_rows(device, shape):
    (batch, rows, width), x = shape, whole_numbers(3, *shape)
    launch(device, sum_down_rows, out := torch.zeros(batch, width), x, BATCH=batch, ROWS=rows, WIDTH=width)
    assert out.equal(x.sum((0, 2)))


@triton.jit
def fields_as_bf16(out_ptr, words_ptr, BITS: tl.constexpr):
    offs = tl.arange(0, 1024)
    words = tl.load(words_ptr + offs)
    tl.store(out_ptr + offs, ((words & (1 << BITS) - 1) - 1).to(tl.bfloat16).to(tl.float32))
    tl.store(out_ptr + 1024 + offs, (words << 22 >> 31 - BITS).to(tl.bfloat16).to(tl.float32))


@pytest.mark.parametrize("bits", [8, 9])
def test_only_an_integer_that_bf16_holds_is_not_rounded(device, bits):
    words = torch.arange(1024, dtype=torch.int32)
    launch(device, fields_as_bf16, out := torch.zeros(2, 1024), words, BITS=bits)
    expected = torch.stack([(words & (1 << bits) - 1) - 1, words << 22 >> 31 - bits])
    assert out.equal(expected.bfloat16().float())


@triton.jit
def few_results(out_ptr, a_ptr, b_ptr, PEEKS: tl.constexpr):
    rows, total, largest = tl.arange(0, 4)[:, None], tl.full((4, 4), 1.0, tl.float32), -1e9
    for _ in range(2):
        for start in range(0, 96, 32):
            offs = rows * 96 + start + tl.arange(0, 32)[None, :]
            total = tl.dot(tl.load(a_ptr + offs), tl.trans(tl.load(b_ptr + offs)), total)
            if PEEKS:
                largest = tl.maximum(largest, tl.max(total))
    tl.store(out_ptr + rows * 4 + tl.arange(0, 4)[None, :], total + largest * PEEKS)


@pytest.mark.parametrize("peeks", [False, True])
def test_sums_stay_in_lanes_only_while_nothing_looks_at_them(device, peeks):
    a, b, out = whole_numbers(4, 96), whole_numbers(1, 4, 96)[0], torch.zeros(4, 4)
    launch(device, few_results, out, a.bfloat16(), b.bfloat16(), PEEKS=peeks)
    steps = torch.einsum("msk,nsk->smn", a.view(4, 3, 32), b.view(4, 3, 32)).repeat(2, 1, 1).cumsum(0) + 1
    assert out.equal(steps[-1] + steps.max() * peeks)
