"""The cpu device's compiler, on kernels that are not ours: against torch, and against the interpreter."""

import math

import pytest
import torch
import triton
import triton.language as tl

from streamscope.compiler.ir import UnsupportedKernelError
from streamscope.runtime.launch import Label, Launch
from support.devices import on, run

N = 64


def launch(device, kernel, *args, grid=(1,), **constants):
    run(device, Launch(Label("test"), kernel, grid, args, constants))


@triton.jit
def convert(out_ptr, x_ptr):
    offs = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs))


def converted(device, x, dtype):
    out = torch.empty(x.shape, dtype=dtype)
    launch(device, convert, out, x, grid=(len(x) // 1024,))
    return out


def assert_same(ours, reference):
    torch.testing.assert_close(ours, reference, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_converts_and_every_tie_rounds_as_in_torch(device, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same(converted(device, every, torch.float32), every.float())
    ties = ((every.double() + every.roll(1).double()) / 2).float()
    edges = torch.tensor([65519.99, 65520.0, 3.4e38, 1e-45]).repeat(256)
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), every.float(), edges])
    assert_same(converted(device, x, dtype), x.to(dtype))


@triton.jit
def exponential(x_ptr):
    offs = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(x_ptr + offs, tl.exp(tl.load(x_ptr + offs)))


def test_exp_is_accurate_over_its_whole_range(device):
    special = torch.tensor([-math.inf, math.inf, math.nan, 0.0, -1e30, 1e30, 88.72, 88.73])
    x = torch.cat([torch.linspace(-100, 100, 65536 - len(special)), special])
    expected = x.double().exp().float()
    launch(device, exponential, x, grid=(64,))
    torch.testing.assert_close(x, expected, rtol=3e-7, atol=2e-38, equal_nan=True)


# Each of these maps 64 floats to 64 floats, given a count that is not known when compiling.


@triton.jit
def loop_that_swaps(x, count):
    a, b = x, x * 0 + 1
    for _ in range(count):
        a, b = b, a + b
    return a - 2 * b


@triton.jit
def loop_that_transposes(x, count):
    square = tl.reshape(x, (8, 8))
    for i in range(count):
        square = tl.trans(square) + square * i
    return tl.reshape(square, (64,))


@triton.jit
def while_and_if(x, count):
    steps = 0
    while count != 1:
        if count % 2 == 0:
            count //= 2
            x += steps
        else:
            count = 3 * count + 1
        steps += 1
    return x


@triton.jit
def reductions(x, count):
    square = tl.reshape(x, (8, 8))
    rows, columns = tl.argmax(square, axis=1), tl.min(square, axis=0)
    return tl.reshape(rows[:, None] + columns[None, :], (64,)) + tl.sum(x) + tl.argmin(x, axis=0)


@triton.jit
def running_totals(x, count):
    return tl.cumsum(x, axis=0) + tl.reshape(tl.cumsum(tl.reshape(x, (4, 16)), axis=0), (64,))


@triton.jit
def integers(x, count):
    i = (x * 1000).to(tl.int32)
    narrow = (i.to(tl.int8) * 3).to(tl.int32)
    return ((i // count + i % count + (i >> 2) + (i << 3) + narrow + tl.abs(i)) ^ 5).to(tl.float32)


@triton.jit
def functions(x, count):
    positive = tl.abs(x) + 1
    smooth = tl.log(positive) + tl.sqrt(positive) + tl.sin(x) + tl.cos(x) + tl.exp2(x) + tl.erf(x)
    return tl.where((x > 0) | (x < -1), smooth, tl.floor(x) + tl.clamp(x, -0.5, 0.25))


@triton.jit
def random_numbers(x, count):
    return tl.rand(count, tl.arange(0, 64))


@triton.jit
def one_zero_in_three_roles(x, count):
    zero = tl.zeros((4, 16), dtype=tl.float32)
    a, acc = tl.reshape(x, (4, 16)), zero
    b = (tl.arange(0, 16)[:, None] - tl.arange(0, 16)[None, :]).to(tl.float32) / 64
    for _ in range(count):
        acc += tl.dot(a + acc / 4, b, zero, input_precision="ieee")
    return tl.reshape(acc + zero, (64,))


@triton.jit
def apply(out_ptr, x_ptr, count, FUNCTION: tl.constexpr):
    offs = tl.arange(0, 64)
    tl.store(out_ptr + offs, FUNCTION(tl.load(x_ptr + offs), count))


@on("interpreter")
@pytest.mark.parametrize(
    "function",
    [
        *(loop_that_swaps, loop_that_transposes, while_and_if, reductions, running_totals),
        *(integers, functions, random_numbers, one_zero_in_three_roles),
    ],
    ids=lambda function: function.__name__,
)
def test_agrees_with_the_interpreter(device, checked_cpu, function):
    x = torch.randn(N, generator=torch.Generator().manual_seed(0))
    expected, ours = torch.zeros(N), torch.full((N,), math.nan)
    launch(device, apply, expected, x, 7, FUNCTION=function)
    launch(checked_cpu, apply, ours, x, 7, FUNCTION=function)
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


@triton.jit
def number_the_grid(out_ptr):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if y == 1:
        return
    tl.store(out_ptr + (z * tl.num_programs(1) + y) * tl.num_programs(0) + x, 100 * z + 10 * y + x)


def test_three_grid_axes_and_an_early_return(device):
    out = torch.full((2, 3, 5), -1, dtype=torch.int32)
    launch(device, number_the_grid, out, grid=(5, 3, 2))
    expected = [-1 if y == 1 else 100 * z + 10 * y + x for z in range(2) for y in range(3) for x in range(5)]
    assert out.flatten().tolist() == expected


@triton.jit
def walk_with_holes(out_ptr, x_ptr, count):
    offs = tl.arange(0, 8)
    pointers, total = x_ptr + 7 - offs, tl.zeros((8,), dtype=tl.float32)
    for _ in range(count):
        total += tl.load(pointers, mask=offs % 3 != 1, other=-1.0)
        pointers += 8
    tl.store(out_ptr + 2 * offs, total, mask=offs > 0)


@on("cpu", "cpu-checked")
def test_masks_with_holes_and_pointers_that_a_loop_carries(device):
    x, out, expected = torch.arange(24.0), torch.zeros(16), torch.zeros(16)
    launch(device, walk_with_holes, out, x, 3)
    expected[2::2] = x.view(3, 8).flip(1).sum(0).where(torch.arange(8) % 3 != 1, -3)[1:]
    assert_same(out, expected)


@triton.jit
def count_in_bins(counts_ptr):
    tl.store(counts_ptr + tl.arange(0, 4), tl.histogram(tl.arange(0, 32), 4))


def test_an_unsupported_operation_is_named_with_its_line(device):
    line = count_in_bins.fn.__code__.co_firstlineno + 2
    message = rf"test_cpu_compiler.py:{line}: .* tt.histogram.*--device interpreter"
    with pytest.raises(UnsupportedKernelError, match=message):
        launch(device, count_in_bins, torch.zeros(4))
