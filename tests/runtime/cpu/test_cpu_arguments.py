"""A kernel's arguments have the types on the cpu device that they have on a GPU."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from streamscope.compiler.ir import UnsupportedKernelError
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Label, Launch
from support.devices import on, run


def launch(device, kernel, *args, **constants):
    run(device, Launch(Label("test"), kernel, (1,), args, constants))


@triton.jit
def annotated_integers(out_ptr, wide: tl.int64, narrow: tl.int8, unsigned: tl.uint32, flag: tl.int1):
    tl.store(out_ptr, wide << 32)
    tl.store(out_ptr + 1, narrow + narrow)
    tl.store(out_ptr + 2, unsigned >> 1)
    tl.store(out_ptr + 3, flag)


@pytest.mark.parametrize(
    ("values", "expected"),
    [((3, 100, 2**32 - 2, True), [3 << 32, -56, 2**31 - 1, 1]), ((1, 1, 1, 0), [1 << 32, 2, 0, 0])],
)
def test_an_annotation_gives_an_integer_its_width_and_sign(device, values, expected):
    out = torch.zeros(4, dtype=torch.int64)
    launch(device, annotated_integers, out, *values)
    assert out.tolist() == expected


@triton.jit
def annotated_floats(out_ptr, plain, double: tl.float64, single: float, half: tl.float16, brain: tl.bfloat16):
    tl.store(out_ptr, plain)
    tl.store(out_ptr + 1, double)
    tl.store(out_ptr + 2, single)
    tl.store(out_ptr + 3, half)
    tl.store(out_ptr + 4, brain)


def test_an_annotation_gives_a_float_its_precision(device):
    out, single = torch.zeros(5, dtype=torch.float64), float(np.float32(0.1))
    launch(device, annotated_floats, out, *[0.1] * 5)
    assert out.tolist() == [single, 0.1, single, float(np.float16(0.1)), 0.099609375]  # a bf16 is cut short
    launch(device, annotated_floats, out, 3.0, 1, 3, np.float32(3), True)
    assert out.tolist() == [3, 1, 3, 3, 1]


@triton.jit
def describe(out_ptr, x):
    tl.store(out_ptr, x.dtype.primitive_bitwidth)
    tl.store(out_ptr + 1, x >> 30)


@pytest.mark.parametrize(("value", "bits"), [(-(2**31), 32), (2**31, 64), (2**64 - 1, 64)])
def test_with_no_annotation_the_value_decides(device, value, bits):
    out = torch.zeros(2, dtype=torch.int64)
    launch(device, describe, out, value)
    assert out.tolist() == [bits, value >> 30]


@triton.jit
def add_constant(out_ptr, x, STEP: tl.constexpr):
    tl.store(out_ptr, x + STEP)


def test_equal_constants_of_different_types_give_different_kernels(device):
    out = torch.zeros(2, dtype=torch.float64)
    launch(device, add_constant, out[0], 2**24 + 1, STEP=2)
    launch(device, add_constant, out[1], 2**24 + 1, STEP=2.0)
    assert out.tolist() == [2**24 + 3, 2**24 + 2]


@triton.jit
def unsigned_arithmetic(out_ptr, floats_ptr, x_ptr):
    offs = tl.arange(0, 8)
    x, y = tl.load(x_ptr + offs), tl.load(x_ptr + 7 - offs)
    results = (x >> 3, x // y, x % y, x * y, tl.minimum(x, y), x < y, tl.max(x), tl.sort(x))
    for i in tl.static_range(8):
        tl.store(out_ptr + 8 * i + offs, results[i])
    tl.store(floats_ptr + offs, x)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_unsigned_tensors(checked_cpu, dtype):
    top = int(np.iinfo(dtype).max)
    x = np.array([top, 3, top // 2 + 1, 7, top - 9, top // 2, 1, 100], dtype)
    y, out, floats = x[::-1], np.zeros((8, 8), dtype), np.zeros(8)
    launch(checked_cpu, unsigned_arithmetic, *map(torch.from_numpy, (out, floats, x)))
    expected = [x >> 3, x // y, x % y, x * y, np.minimum(x, y), x < y, np.full_like(x, top), np.sort(x)]
    assert out.tolist() == [row.tolist() for row in expected]
    assert floats.tolist() == x.astype(float).tolist()


@triton.jit
def copy_one(out_ptr: tl.pointer_type(tl.float32), x_ptr: tl.const):
    tl.store(out_ptr, tl.load(x_ptr))


def test_other_ways_to_pass_a_pointer(checked_cpu):
    out, x = torch.zeros(2), torch.tensor([-1], dtype=torch.int8)
    launch(checked_cpu, copy_one, out, triton.reinterpret(x, tl.uint8))
    launch(checked_cpu, copy_one, out[1].data_ptr(), x)
    assert out.tolist() == [255, -1]


class Strided(NamedTuple):
    pointer: torch.Tensor
    stride: int


@triton.jit
def doubled(x):
    return 2 * x


@triton.jit
def tripled(x):
    return 3 * x


@triton.jit
def weighted_sum(out_ptr, inputs, rest, FUNCTIONS: tl.constexpr):
    offs, total = tl.arange(0, 4), tl.zeros((4,), tl.float32)
    for i in tl.static_range(len(inputs)):
        total += FUNCTIONS[i](tl.load(inputs[i].pointer + offs * inputs[i].stride))
    if rest[0] is None:
        total *= rest[1]
    tl.store(out_ptr + offs, total)


def test_tuples_may_be_nested_and_named_and_hold_constants(checked_cpu):
    out, x, y = torch.zeros(4), torch.arange(4.0), torch.arange(8, dtype=torch.int16)
    inputs = Strided(x, 1), Strided(y, 2)
    launch(checked_cpu, weighted_sum, out, inputs, (None, 0.5), FUNCTIONS=(doubled, tripled))
    assert out.equal((2 * x + 3 * y[::2]) / 2)
    with pytest.raises(KernelFaultError, match=r"a load outside inputs\[1\]\[0\],"):
        launch(checked_cpu, weighted_sum, out, (inputs[0], Strided(y, 3)), (None, 0.5), (doubled, tripled))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (2**64, "x does not fit in 64 bits"),
        ([1, 2], "x is of type list"),
        (torch.zeros(1, dtype=torch.complex64), "x has elements of complex64"),
        (TensorDescriptor.from_tensor(torch.zeros(4, 4), [4, 4]), "x is of type TensorDescriptor"),
    ],
    ids=["huge", "list", "complex", "descriptor"],
)
def test_what_cannot_be_passed_is_named(device, value, message):
    with pytest.raises(ValueError, match=f"^describe: {message}"):
        launch(device, describe, torch.zeros(2), value)


def test_a_float_is_not_taken_for_an_annotated_integer(device):
    with pytest.raises(ValueError, match=r"wide is of type float, .* as i64"):
        launch(device, annotated_integers, torch.zeros(4), 2.5, 2, 2, True)


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz], ids=str
)
def test_8_bit_floats_are_refused_in_our_own_words(device, dtype):
    with pytest.raises(UnsupportedKernelError, match="the cpu device does not support 8-bit floats"):
        launch(device, copy_one, torch.zeros(1), torch.zeros(1, dtype=dtype))


@triton.jit
def convert(out_ptr, x_ptr, N: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, N), tl.load(x_ptr + tl.arange(0, N)).to(out_ptr.dtype.element_ty))


@triton.jit
def small_product(out_ptr, a_ptr, b_ptr, M: tl.constexpr):
    rows, square = (
        tl.arange(0, M)[:, None] * 32 + tl.arange(0, 32),
        tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32),
    )
    tl.store(out_ptr + rows, tl.dot(tl.load(a_ptr + rows), tl.load(b_ptr + square)))


def test_the_8_bit_float_with_five_bits_of_exponent(device):
    every = torch.arange(256, dtype=torch.uint8).view(torch.float8_e5m2)
    launch(device, convert, wide := torch.zeros(256), every, 256)
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0)) * torch.logspace(-7, 6, 4096)
    launch(device, convert, narrow := torch.zeros(4096, dtype=torch.float8_e5m2), values, 4096)
    assert narrow.float().equal(values.clamp(-57344, 57344).to(torch.float8_e5m2).float())
    a, b = torch.randint(-4, 5, (2, 32, 32)).to(torch.float8_e5m2)
    for m in (4, 32):
        launch(device, small_product, out := torch.zeros(m, 32), a, b, m)
        assert out.equal(a[:m].float() @ b.float())


@triton.jit
def sum_through_a_table(out_ptr, table_ptr, n):
    offs, total = tl.arange(0, 4), tl.zeros((4,), tl.float32)
    for i in range(n):
        row = tl.load(table_ptr + i).to(tl.pointer_type(tl.float16))
        total += tl.load(tl.where(i >= 0, row, row + 1) + offs)
    tl.store(out_ptr + offs, total)
    firsts = tl.load(table_ptr + tl.arange(0, 2)).to(tl.pointer_type(tl.float16))
    tl.store(firsts, -tl.load(firsts))


def table_of(rows):
    return torch.tensor([row.data_ptr() for row in rows])


@on("cpu", "cpu-checked")
def test_pointers_that_were_stored_in_a_tensor(device):
    rows, out = [torch.arange(1, 5).half(), torch.full((4,), 10).half()], torch.zeros(4)
    launch(device, sum_through_a_table, out, table_of(rows), 2)
    assert out.tolist() == [11, 12, 13, 14]
    assert [row[0] for row in rows] == [-1, -10]


def test_a_kernel_with_a_table_is_still_checked_where_it_can_be(checked_cpu):
    rows, out = [torch.zeros(4).half()] * 2, torch.zeros(4)
    with pytest.raises(KernelFaultError, match="a load outside table_ptr"):
        launch(checked_cpu, sum_through_a_table, out, table_of(rows), 3)
    with pytest.raises(KernelFaultError, match=r"py:\d+: a load outside every tensor"):
        launch(checked_cpu, sum_through_a_table, out, torch.zeros(2, dtype=torch.int64), 2)


@triton.jit
def follow_twice(out_ptr, table_ptr):
    pointers = table_ptr.to(tl.pointer_type(tl.pointer_type(tl.float32)))
    tl.store(out_ptr + tl.arange(0, 2), tl.load(tl.load(pointers + tl.arange(0, 2))))


@pytest.mark.skipif(not triton.__version__.startswith(("3.6.", "3.7.")), reason="later Tritons refuse it")
def test_a_pointer_to_pointers(checked_cpu):
    rows, out = [torch.tensor([7.0]), torch.tensor([9.0])], torch.zeros(2)
    launch(checked_cpu, follow_twice, out, table_of(rows))
    assert out.tolist() == [7, 9]


@triton.jit
def scale(out_ptr, x_ptr, factor, OFFSET: tl.constexpr):
    tl.store(out_ptr, tl.load(x_ptr) * factor + OFFSET)


def test_launches_that_python_finds_equal_get_kernels_of_their_own(device):
    large = 2**24 + 1  # which a float32 cannot hold
    for x, factor, offset, expected in [
        (torch.tensor([large], dtype=torch.int32), 1, 0, large),
        (torch.tensor([large], dtype=torch.int32), 1.0, 0, large - 1),
        (torch.tensor([large], dtype=torch.int32), 1, 0.0, large - 1),
        (torch.tensor([2.0]), 1, 0, 2),
        (torch.tensor([3.0]), 1, 0, 3),
    ]:
        launch(device, scale, out := torch.zeros(1, dtype=torch.float64), x, factor, OFFSET=offset)
        assert out.item() == expected
