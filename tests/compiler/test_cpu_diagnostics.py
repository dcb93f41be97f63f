"""What the cpu device says about a kernel: its prints, its faults, and why it does not compile."""

from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from streamscope.compiler.compile_errors import KernelCompileError
from streamscope.compiler.ir import UnsupportedKernelError
from streamscope.runtime.cpu import programs
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Label, Launch
from support.devices import run


def launch_on(device, kernel):
    run(device, Launch(Label("test"), kernel, (1,), (torch.zeros(256), torch.zeros(256), 7)))


def line_of(kernel, nth):
    return f"test_cpu_diagnostics.py:{kernel.fn.__code__.co_firstlineno + 1 + nth}"


@triton.jit
def talkative(out_ptr, x_ptr, n):
    tl.device_print('100% "sure"', tl.arange(0, 2) + n)
    tl.device_assert(n < 5, "n is large")


def test_prints_and_asserts(checked_cpu, capfd):
    with pytest.raises(KernelFaultError, match=f"{line_of(talkative, 2)}: device_assert failed: n is large"):
        launch_on(checked_cpu, talkative)
    assert capfd.readouterr().out.splitlines() == [
        f'pid (0, 0, 0) idx ({i}) 100% "sure": {7 + i}' for i in (0, 1)
    ]


@triton.jit
def f32_helper(x, n, LABEL: tl.constexpr):
    if n > 9:  # an early return keeps the call in the IR
        return x
    tl.device_print(LABEL, x)
    return x + 1


@triton.jit
def bf16_named_like_c(i32, größe, params):
    M_PI = tl.load(größe).to(tl.uint32) - 1
    for _ in range(params - 6):
        M_PI = f32_helper(M_PI, params, '*/ loc(x) #loc999 "a":1 f16 %s\\ \t {')
    double = M_PI + 2
    tl.store(i32, double)


def test_names_and_strings_are_not_taken_for_types_or_for_c(checked_cpu, capfd):
    out = torch.zeros(1)
    run(checked_cpu, Launch(Label("test"), bf16_named_like_c, (1,), (out, torch.zeros(1), 7)))
    assert out.item() == 2
    assert capfd.readouterr().out == 'pid (0, 0, 0) */ loc(x) #loc999 "a":1 f16 %s\\ \t {: 4294967295\n'
    with pytest.raises(KernelFaultError, match="a load outside größe"):
        run(checked_cpu, Launch(Label("test"), bf16_named_like_c, (1,), (out, torch.zeros(0), 7)))


@triton.jit
def walks_too_far(out_ptr, x_ptr, n):
    pointers = x_ptr + tl.arange(0, 64)
    for _ in range(n):
        tl.store(out_ptr + tl.arange(0, 64), tl.load(pointers))
        pointers += 64


def test_a_pointer_that_advances_is_checked_against_its_own_tensor(checked_cpu):
    message = rf"{line_of(walks_too_far, 3)}: a load outside x_ptr, .*: offset 256, and it has 256"
    with pytest.raises(KernelFaultError, match=message):
        launch_on(checked_cpu, walks_too_far)


@triton.jit
def copy_run(out_ptr, x_ptr, start, count):
    offs = tl.arange(0, 16)
    tl.store(out_ptr + offs, tl.load(x_ptr + start + offs, mask=offs < count))


@pytest.mark.parametrize(
    ("start", "count", "stray"), [(0, 10, None), (99, 0, None), (0, 11, 10), (-2, 4, -2), (12, 2, 12)]
)
def test_a_row_is_checked_to_the_element(checked_cpu, start, count, stray):
    launch = Launch(Label("test"), copy_run, (1,), (torch.zeros(16), torch.zeros(10), start, count))
    with nullcontext() if stray is None else pytest.raises(KernelFaultError, match=f"offset {stray},"):
        run(checked_cpu, launch)


@triton.jit
def never_ends(out_ptr, x_ptr, n):
    while n > 0:
        tl.store(out_ptr, n)


def test_a_checked_kernel_gives_up_on_an_endless_loop(checked_cpu):
    with pytest.raises(
        KernelFaultError, match=f"{line_of(never_ends, 1)}: a while loop that is still running"
    ):
        launch_on(checked_cpu, never_ends)


@triton.jit
def count_steps(out_ptr, start, end, step):
    for _ in range(start, end, step):
        tl.store(out_ptr, tl.load(out_ptr) + 1)


@pytest.mark.parametrize(
    ("bounds", "cause"),
    [
        ((0, 5, 0), "step is 0"),
        ((0, 5, -2), "step is negative"),
        ((0, 2**31 - 1, 2**30), "counter overflows"),
    ],
)
def test_a_for_loop_that_cannot_end_is_a_fault(checked_cpu, bounds, cause):
    with pytest.raises(KernelFaultError, match=f"{line_of(count_steps, 1)}: a for loop .*{cause}"):
        run(checked_cpu, Launch(Label("test"), count_steps, (1,), (torch.zeros(1), *bounds)))


@pytest.mark.parametrize(("bounds", "count"), [((5, 5, 0), 0), ((2**31 - 5, 2**31 - 1, 2), 2)])
def test_a_for_loop_that_only_just_ends_is_no_fault(checked_cpu, bounds, count):
    out = torch.zeros(1)
    run(checked_cpu, Launch(Label("test"), count_steps, (1,), (out, *bounds)))
    assert out.item() == count


@triton.jit
def nested_loops(out_ptr, n):
    for i in range(n):
        for j in range(n):
            tl.atomic_add(out_ptr, i + j)


@pytest.mark.parametrize(
    ("grid", "n", "nth_lines"), [((1,), 2**20, (1, 2)), ((2**31 - 1, 65535), 0, (0,))], ids=["loops", "grid"]
)
def test_a_learners_launch_has_a_time_limit(device, monkeypatch, grid, n, nth_lines):
    monkeypatch.setattr(programs, "_PATIENCE_S", 1)
    launch = Launch(Label("test"), nested_loops, grid, (torch.zeros(1), n), is_learners=True, checked=True)
    lines = "|".join(line_of(nested_loops, nth) for nth in nth_lines)
    with pytest.raises(KernelFaultError, match=f"({lines}): the kernel is still running after 1 s"):
        run(device, launch)


def test_each_replay_of_a_launch_gets_the_whole_time_limit(device):
    out, stream = torch.zeros(1), device.stream()
    launch = Launch(Label("test"), count_steps, (1,), (out, 0, 400, 2), is_learners=True, checked=True)
    operation = device.bind(launch)
    _, (*_, stopwatch) = operation.executable._keep_alive
    stopwatch.bytes = 1000  # the seconds that earlier replays took
    stream.enqueue(operation)
    stream.synchronize()
    assert out.item() == 200


@triton.jit
def assembly(out_ptr, x_ptr, n):
    y = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x_ptr)], tl.float32, True, 1)
    tl.store(out_ptr, y)


@triton.jit
def bessel(out_ptr, x_ptr, n):
    tl.store(out_ptr, libdevice.j0(tl.load(x_ptr)))


@triton.jit
def eight_bit_floats(out_ptr, x_ptr, n):
    tl.store(out_ptr, tl.load(x_ptr).to(tl.float8e4nv).to(tl.float32))


@pytest.mark.parametrize(
    ("kernel", "what"),
    [
        (assembly, "inline_asm"),
        (bessel, "__nv_j0f"),
        (eight_bit_floats, "8-bit floats"),
    ],
)
def test_what_is_outside_the_subset_is_refused_with_its_line(device, kernel, what):
    with pytest.raises(UnsupportedKernelError, match=f"{line_of(kernel, 1)}: .*{what}"):
        launch_on(device, kernel)


@triton.jit
def odd_range():
    return tl.arange(0, 100)


@triton.jit
def calls_a_broken_helper(out_ptr, x_ptr, n):
    tl.store(out_ptr + odd_range(), 0.0)


@triton.jit
def misuses_the_library(out_ptr, x_ptr, n):
    tl.store(out_ptr, tl.sum(tl.arange(0, 4), axis=3))


@triton.jit
def asserts_statically(out_ptr, x_ptr, n):
    tl.static_assert(x_ptr.dtype.element_ty == tl.int8, "no good")


@pytest.mark.parametrize(
    ("kernel", "culprit", "cause"),
    [
        (calls_a_broken_helper, odd_range, "power of 2"),
        (misuses_the_library, misuses_the_library, "axis"),
        (asserts_statically, asserts_statically, "static_assert failed. no good"),
    ],
)
def test_invalid_triton_is_refused_with_its_line(device, kernel, culprit, cause):
    with pytest.raises(KernelCompileError, match=f"^{line_of(culprit, 1)}: .*{cause}"):
        launch_on(device, kernel)
