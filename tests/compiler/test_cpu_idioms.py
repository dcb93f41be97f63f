"""The Triton that learners write, compiled by the cpu device: each construct against the interpreter."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from streamscope.runtime.launch import Label, Launch
from support.devices import on, run

# Each of these kernels gets 256 floats to read and 256 to write, and a 7 that is not known when compiling.


@triton.jit
def pointers_that_advance(out_ptr, x_ptr, n):
    rows, columns = tl.arange(0, 4), tl.arange(0, 8)
    block, row, fanning = x_ptr + rows[:, None] * 64 + columns[None, :], x_ptr, x_ptr + columns
    acc = tl.zeros([4, 8], dtype=tl.float32)
    for k in tl.range(0, tl.cdiv(8 * n - 3, 8), num_stages=2):
        acc += tl.load(block, mask=columns[None, :] < 8 * n - 3 - k * 8, other=0.0) * tl.load(row)
        acc += tl.load(fanning)[None, :]
        block += 8
        row += k
        fanning += columns
    tl.store(out_ptr + rows[:, None] * 8 + columns[None, :], acc + tl.load(block) + tl.load(row))


@triton.jit
def pointers_in_nested_loops(out_ptr, x_ptr, n):
    offs = tl.arange(0, 4)
    source, target = x_ptr + offs, out_ptr + offs
    for i in range(n):
        for _ in range(i):
            tl.store(target, tl.load(source) + i)
            target += 4
        source += i * n
    tl.store(target, tl.load(source))


@triton.jit
def block_pointers(out_ptr, x_ptr, n):
    source = tl.make_block_ptr(x_ptr, (n, 30), (32, 1), (0, 0), (8, 16), (1, 0))
    total = tl.zeros((8, 16), dtype=tl.float32)
    for _ in range(2):
        total += tl.load(source, boundary_check=(0, 1), padding_option="zero")
        source = tl.advance(source, (0, 16))
    tl.store(
        tl.make_block_ptr(out_ptr, (n, 13), (16, 1), (0, 0), (8, 16), (1, 0)), total, boundary_check=(0, 1)
    )


@triton.jit
def tensor_descriptors(out_ptr, x_ptr, n):
    source = tl.make_tensor_descriptor(x_ptr, [n, 30], [32, 1], [8, 16])
    target = tl.make_tensor_descriptor(out_ptr, [n, 13], [16, 1], [8, 16])
    target.store([0, 0], source.load([0, 0]) + source.load([0, 16]))


@triton.jit
def hints(out_ptr, x_ptr, n):
    tl.static_assert(x_ptr.dtype.element_ty == tl.float32)
    tl.assume(n > 0)
    offs = tl.max_contiguous(tl.multiple_of(tl.arange(0, 64), 64), 64)
    x = tl.load(x_ptr + offs, cache_modifier=".ca")
    y = tl.load(x_ptr + 64 + offs, eviction_policy="evict_last") + tl.load(x_ptr, volatile=True)
    tl.store(out_ptr + offs, x, cache_modifier=".wb")
    tl.debug_barrier()
    tl.store(out_ptr + 64 + offs, tl.load(out_ptr + 63 - offs) + y)


@triton.jit
def softmax_of_a_padded_row(out_ptr, x_ptr, n):
    offs = tl.arange(0, 64)
    x = tl.load(x_ptr + offs, mask=offs < 8 * n, other=-float("inf"))
    tl.store(out_ptr + offs, tl.softmax(x), mask=offs < 8 * n)
    tl.store(out_ptr + 64 + offs, tl.exp2(x - x.max(axis=0)) + tl.sigmoid(x))


@triton.jit
def casts(out_ptr, x_ptr, n):
    offs = tl.arange(0, 64)
    x = tl.load(x_ptr + offs)
    bits = x.to(tl.uint32, bitcast=True)
    whole = (
        tl.cast(x * 100, tl.int64) // n + (bits >> 28) % 3 + (x > 0).to(tl.int16) + tl.umulhi(bits, bits) % 5
    )
    tl.store(out_ptr + offs, whole.to(out_ptr.dtype.element_ty))
    tl.store(
        out_ptr + 64 + offs,
        x.to(tl.float16).to(tl.float64) * 3 + (bits & 0x7FFFFFFF).to(tl.float32, bitcast=True),
    )


@triton.jit
def more_functions(out_ptr, x_ptr, n):
    offs = tl.arange(0, 64)
    x = tl.load(x_ptr + offs)
    positive = tl.abs(x) + 1
    roots = tl.rsqrt(positive) + tl.sqrt_rn(positive) + tl.log2(positive) + tl.div_rn(x, positive)
    tl.store(
        out_ptr + offs, roots + tl.fma(x, x, positive) + tl.ceil(x) + positive % 0.75 + tl.fdiv(x, positive)
    )
    tl.store(out_ptr + 64 + offs, tl.minimum(x, 0.5) - tl.maximum(-x, 0) + min(n, 3) + max(n, 9) + ~(x > 0))


@triton.jit
def random_numbers(out_ptr, x_ptr, n):
    offs = tl.arange(0, 64)
    tl.store(out_ptr + offs, tl.randn(n, offs))
    tl.store(out_ptr + 64 + offs, tl.randint(n, offs) & 1023)
    tl.store(out_ptr + 128 + offs, tl.where(tl.rand(n, offs) > 0.5, tl.load(x_ptr + offs) / 0.5, 0.0))


@triton.jit
def larger_and_count(a, count_a, b, count_b):
    return tl.maximum(a, b), count_a + count_b


@triton.jit
def more_reductions(out_ptr, x_ptr, n):
    offs = tl.arange(0, 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    x = tl.load(x_ptr + offs)
    largest, where = tl.max(x, axis=1, return_indices=True, keep_dims=True)
    peak, count = tl.reduce((x, (x > 0).to(tl.int32)), 0, larger_and_count)
    tl.store(out_ptr + offs, largest + where + (peak * count)[None, :] + tl.xor_sum(offs * n, 1)[:, None])
    tl.store(out_ptr + 64 + offs, tl.cumprod(x, axis=1) + tl.cumsum(x, axis=0, reverse=True))


@triton.jit
def rearrangements(out_ptr, x_ptr, n):
    offs = tl.arange(0, 16)
    x = tl.load(x_ptr + offs)
    even, odd = tl.split(tl.reshape(x, (8, 2)))
    tl.store(out_ptr + offs, tl.interleave(odd, -even))
    tl.store(out_ptr + 16 + offs, tl.ravel(tl.permute(tl.reshape(x, (2, 4, 2)), (2, 0, 1))))
    tl.store(out_ptr + 32 + offs, tl.gather(x, offs * n % 16, 0))
    tl.store(out_ptr + 48 + offs, tl.sort(x) + 2 * tl.flip(x, 0))
    tl.store(out_ptr + 64 + offs, tl.sort(tl.cat(odd, even * 2, can_reorder=True)))


@triton.jit
def clipped(i, limit):
    if i > limit:
        return limit
    return i


@triton.jit
def loops_and_returns(out_ptr, x_ptr, n):
    for i in range(n, -1, -2):
        for j in tl.static_range(2):
            tl.store(out_ptr + 2 * i + j, tl.load(x_ptr + clipped(i, n - 3)) if j == 0 and i > 1 else -1.0)
    i = 0
    while (i < 50) and (tl.load(x_ptr + i) < 1):
        i += 1
    tl.store(out_ptr + 32, i)
    if n > 5:
        return
    tl.store(out_ptr + 33, 1.0)


@triton.jit
def products(out_ptr, x_ptr, n):
    offs = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + offs)
    half = x.to(tl.float16)
    tl.store(out_ptr + offs, (tl.dot(half, half.T) + tl.dot(x.trans(), x, input_precision="ieee")) / 16)


@triton.jit
def atomics(out_ptr, x_ptr, n):
    offs = tl.arange(0, 8)
    x = tl.load(x_ptr + offs)
    tl.atomic_add(out_ptr + offs % 2, x, mask=offs < n)
    tl.atomic_max(out_ptr + 8 + offs, x)
    tl.store(out_ptr + 16 + offs, tl.atomic_min(out_ptr + 8 + offs, -x))
    lock = (out_ptr + 32).to(tl.pointer_type(tl.int32))
    while tl.atomic_cas(lock, 0, n) != 0:
        pass
    tl.store(out_ptr + 33, tl.atomic_xchg(lock, 0))


@triton.jit
def bitwise_atomics(out_ptr, x_ptr, n):
    offs = tl.arange(0, 8)
    words = (out_ptr + 64).to(tl.pointer_type(tl.int32)) + offs
    tl.atomic_or(words, offs * n)
    tl.atomic_xor(words, 21)
    tl.atomic_and(words, 27)
    tl.atomic_add(words, 100)
    tl.store(out_ptr + offs, tl.atomic_xchg(words, 0))


@triton.jit
def decay(rate_a, state_a, rate_b, state_b):
    return rate_a * rate_b, state_a * rate_b + state_b


@triton.jit
def scans_and_whole_reductions(out_ptr, x_ptr, n):
    offs = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + offs)
    _, state = tl.associative_scan((tl.zeros_like(x) + 1 / n, x), 1, decay)
    tl.store(out_ptr + offs, state + tl.sum(x) + tl.max(x) + tl.sum(x > 0))
    tl.store(out_ptr + 64 + offs, tl.broadcast_to(tl.expand_dims(tl.argmin(x, 0), 0), 4, 16))


@triton.jit
def strided_product_in_swizzled_order(out_ptr, x_ptr, n):
    """[n, 2n + 5] @ [2n + 5, n] in tiles of 4 by 4, whose rows wrap around in place of a mask."""
    k = 2 * n + 5
    for tile in range(4):
        tile_m, tile_n = tl.swizzle2d(tile // 2, tile % 2, 2, 2, 2)
        rows, columns, offs_k = tile_m * 4 + tl.arange(0, 4), tile_n * 4 + tl.arange(0, 4), tl.arange(0, 16)
        a = x_ptr + (rows[:, None] % n * k + offs_k[None, :])
        b = x_ptr + (offs_k[:, None] * n + columns[None, :] % n)
        acc = tl.zeros((4, 4), dtype=tl.float32)
        for step in range(tl.cdiv(k, 16)):
            left = tl.load(a, mask=offs_k[None, :] < k - step * 16, other=0.0)
            right = tl.load(b, mask=offs_k[:, None] < k - step * 16, other=0.0)
            acc = tl.dot(left, right, acc, input_precision="ieee")
            a += 16
            b += 16 * n
        mask = (rows[:, None] < n) & (columns[None, :] < n)
        tl.store(out_ptr + rows[:, None] * n + columns[None, :], acc, mask=mask)


@triton.jit(noinline=True)
def halves(x, n):
    if n > 3:
        return x / 2, n - 1
    return x, n + 2


@triton.jit
def magnitude(x, n):
    if n % 2 == 0:
        return tl.abs(x)
    return -x + clipped(n, 2)


@triton.jit
def helpers_that_return_early(out_ptr, x_ptr, n):
    offs = tl.arange(0, 8)
    x, first = tl.load(x_ptr + offs), tl.load(x_ptr)
    for i in range(n):
        x = magnitude(x, i) - magnitude(x - 1, i + 1) / 4
        first, n = halves(first, n)
    tl.store(out_ptr + offs, x + first + n)


@triton.jit
def variables_first_set_in_a_branch(out_ptr, x_ptr, n):
    offs = tl.arange(0, 8)
    if n > 3:
        source, scale = x_ptr + offs, 2.0
    else:
        source, scale = out_ptr + offs, 3.0
    while n > 0:
        tl.store(out_ptr + n * 8 + offs, tl.load(tl.where(offs < n, source, x_ptr)) * scale)
        source += 8
        n -= 2


def result(device, kernel, grid=(1,)):
    out, x = torch.zeros(256), torch.randn(256, generator=torch.Generator().manual_seed(0))
    run(device, Launch(Label("test"), kernel, grid, (out, x, 7)))
    return out, x


@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
@pytest.mark.filterwarnings("ignore:tl.cat.can_reorder=True. is deprecated")  # Triton 3.6 has no other cat
@on("interpreter")
@pytest.mark.parametrize(
    "kernel",
    [
        *(pointers_that_advance, pointers_in_nested_loops, block_pointers, hints, softmax_of_a_padded_row),
        *(casts, more_functions, random_numbers, more_reductions, rearrangements, loops_and_returns),
        *(products, atomics, bitwise_atomics, scans_and_whole_reductions, helpers_that_return_early),
        *(strided_product_in_swizzled_order, variables_first_set_in_a_branch, tensor_descriptors),
    ],
    ids=lambda kernel: kernel.__name__,
)
def test_agrees_with_the_interpreter(device, checked_cpu, kernel):
    if kernel is block_pointers and tuple(map(int, triton.__version__.split(".")[:2])) > (3, 7):
        pytest.skip("needs Triton 3.7 or older: 3.9 has no block pointers")
    expected, _ = result(device, kernel)
    assert expected.any()
    torch.testing.assert_close(result(checked_cpu, kernel)[0], expected, rtol=1e-5, atol=1e-5)


@triton.jit
def library_functions(out_ptr, x_ptr, n):
    offs = tl.arange(0, 256)
    x = tl.load(x_ptr + offs)
    smooth = (
        libdevice.tanh(x)
        + libdevice.pow(tl.abs(x), 1.5)
        + libdevice.atan2(x, 2.0)
        + libdevice.rsqrt(x * x + 1)
    )
    tl.store(out_ptr + offs, smooth + libdevice.isnan(tl.sqrt(x)))


def test_libdevice_agrees_with_torch(device):
    """The interpreter has no libdevice."""
    out, x = result(device, library_functions)
    expected = x.tanh() + x.abs() ** 1.5 + (x / 2).atan() + (x * x + 1).rsqrt() + (x < 0)
    torch.testing.assert_close(out, expected)


@triton.jit
def count_programs(out_ptr, x_ptr, n):
    tl.atomic_add(out_ptr, 1.0)


def test_no_atomic_update_is_lost_between_workers(device):
    assert result(device, count_programs, grid=(500_000,))[0][0] == 500_000
