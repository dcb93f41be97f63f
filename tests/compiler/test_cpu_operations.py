"""Every kind of `dot`, atomics on floats, and tiles of many axes, against torch."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDAOptions

from streamscope.runtime.launch import Label, Launch
from support.devices import full, run


def launch(device, kernel, *args, grid=(1,), **constants):
    run(device, Launch(Label("test"), kernel, grid, args, constants))


def integers(limit, *shape):
    return torch.randint(-limit, limit, shape, generator=torch.Generator().manual_seed(sum(shape)))


@triton.jit
def block(B: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    offs = tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]
    if B > 0:
        offs = tl.arange(0, B)[:, None, None] * M * N + offs[None, :, :]
    return offs


@triton.jit
def add_products(out_ptr, a_ptr, b_ptr, count, B: tl.constexpr):
    acc = tl.load(out_ptr + block(B, 16, 64))
    for _ in range(count):
        a, b = tl.load(a_ptr + block(B, 16, 32)), tl.load(b_ptr + block(B, 64, 32))
        b = tl.permute(b, (0, 2, 1)) if B > 0 else tl.trans(b)
        acc = tl.dot(a, b, acc, input_precision="ieee", out_dtype=acc.dtype)
    tl.store(out_ptr + block(B, 16, 64), acc)


# Whole numbers, so that every sum is exact. Those of int8 and fp64 are too large for a narrower type.
@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrices", "batched"])
@pytest.mark.parametrize(
    ("dtype", "result", "limit"),
    [
        (torch.int8, torch.int32, 128),
        (torch.float64, torch.float64, 2**20),
        (torch.float16, torch.float16, 30),
        (torch.bfloat16, torch.float32, 100),
    ],
    ids=str,
)
def test_dot(device, batch, dtype, result, limit):
    a, b, start = (integers(limit, *batch, *shape) for shape in [(16, 32), (64, 32), (16, 64)])
    out, expected = start.to(result), start
    launch(device, add_products, out, a.to(dtype), b.to(dtype), 2, B=sum(batch))
    for _ in range(2):
        expected = (expected.double() + a.double() @ b.double().mT).to(result)
    assert out.equal(expected)


@triton.jit
def multiply(out_ptr, a_ptr, b_ptr, PRECISION: tl.constexpr):
    a, b = tl.load(a_ptr + block(0, 16, 32)), tl.load(b_ptr + block(0, 32, 16))
    tl.store(out_ptr + block(0, 16, 16), tl.dot(a, b, input_precision=PRECISION))


@pytest.mark.parametrize("precision", CUDAOptions.allowed_dot_input_precisions)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dot_at_every_input_precision(device, precision, dtype):
    a, b, out = integers(100, 16, 32).to(dtype), integers(100, 32, 16).to(dtype), torch.zeros(16, 16)
    launch(device, multiply, out, a, b, PRECISION=precision)
    assert out.equal(a.float() @ b.float())


@triton.jit
def through_fp8(x_ptr):
    quartz = tl.load(x_ptr + tl.arange(0, 4))
    tl.store(x_ptr + tl.arange(0, 4), quartz.to(tl.float8e5).to(tl.float32))


def test_a_name_is_not_taken_for_a_rounding_mode(device):
    x = torch.tensor([0.1, 1.2, -3.4, 500])
    expected = x.to(torch.float8_e5m2).float()
    launch(device, through_fp8, x)
    assert x.equal(expected)


@triton.jit
def take_tickets(counts_ptr, tickets_ptr, step):
    offs = tl.arange(0, 4)
    old = tl.atomic_add(counts_ptr + offs, step, mask=offs != 2)
    tl.store(tickets_ptr + tl.program_id(0) * 4 + offs, old)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_atomic_adds_of_16_bit_floats_round_each_sum_and_lose_none(checked_cpu, dtype):
    counts, tickets = torch.zeros(4, dtype=dtype), torch.zeros(200, 4, dtype=dtype)
    launch(checked_cpu, take_tickets, counts, tickets, 0.3, grid=(200,))
    sums = [torch.zeros((), dtype=dtype)]
    for _ in range(200):
        sums.append(sums[-1] + torch.tensor(0.3, dtype=dtype))
    assert counts.tolist() == [sums[-1], sums[-1], 0, sums[-1]]
    assert tickets[:, 3].sort().values.tolist() == sums[:-1]


@triton.jit
def swap_if_equal(x_ptr, expected_ptr):
    offs = tl.arange(0, 4)
    expected = tl.load(expected_ptr + offs)
    tl.store(expected_ptr + offs, tl.atomic_cas(x_ptr + offs, expected, tl.full((4,), 9, expected.dtype)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_compare_and_swap_compares_bits(device, dtype):
    x = torch.tensor([1.5, 2, -0.0, torch.inf], dtype=dtype)
    expected, before = torch.tensor([1.5, 3, 0.0, torch.inf], dtype=dtype), x.clone()
    launch(device, swap_if_equal, x, expected)
    assert x.tolist() == [9, 2, 0, 9]
    assert expected.equal(before)


@triton.jit
def rearrange(out_ptr, x_ptr, FUNCTION: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    y = FUNCTION(tl.load(x_ptr + block(0, M, N)))
    tl.store(out_ptr + block(0, y.shape[0], y.shape[1]), y)


@triton.jit
def ascending(x):
    return tl.sort(x)


@triton.jit
def descending(x):
    return tl.sort(x, descending=True)


@triton.jit
def top_four(x):
    return tl.topk(x, 4)


@triton.jit
def flipped(x):
    return tl.flip(tl.flip(x, 1), 0)


@triton.jit
def six_axes(x):
    cube = tl.permute(tl.reshape(x, (2, 4, 2, 8, 2, 4)), (5, 3, 1, 0, 2, 4))
    return tl.reshape(tl.cumsum(tl.cumsum(cube, 1), 3) + tl.max(cube, 2, keep_dims=True), x.shape)


def six_axes_in_torch(x):
    cube = x.view(2, 4, 2, 8, 2, 4).permute(5, 3, 1, 0, 2, 4)
    return (cube.cumsum(1).cumsum(3) + cube.amax(2, keepdim=True)).reshape(x.shape)


@pytest.mark.parametrize(
    ("function", "reference", "shape", "dtype"),
    [
        (ascending, lambda x: x.sort().values, (1, 512), torch.float16),
        full(ascending, lambda x: x.sort().values, (1, 4096), torch.float32),
        (descending, lambda x: x.sort(descending=True).values, (4, 32), torch.int64),
        (top_four, lambda x: x.topk(4).values, (2, 512), torch.float32),
        (flipped, lambda x: x.flip(0, 1), (8, 1024), torch.bfloat16),
        (six_axes, six_axes_in_torch, (16, 64), torch.float32),
    ],
    ids=["sort", "long sort", "descending", "topk", "flip", "six axes"],
)
def test_tiles_of_many_axes(checked_cpu, function, reference, shape, dtype):
    x = integers(1000, *shape).to(dtype)
    out = torch.zeros_like(reference(x)).contiguous()
    launch(checked_cpu, rearrange, out, x, FUNCTION=function, M=shape[0], N=shape[1])
    assert out.equal(reference(x))
