"""The generated C, under other compilers and for other processors than this machine's."""

import os
import platform
import shutil
import subprocess

import pytest
import torch

from streamscope import compiler
from streamscope.cli.survey import bind_every_kernel
from streamscope.llama import Context
from streamscope.runtime.cpu.device import CpuDevice
from support import ROOT
from support.checkpoints import load_on, relative_error, some_tokens, write_checkpoint
from support.devices import full

HEADERS = f"-I{compiler.__path__[0]}"
DOT_CHECK = ROOT / "tests" / "support" / "dot_check.c"
ARM_GCC = "aarch64-linux-gnu-gcc"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {missing[0]}")


def assert_dot_check_passes(*command):
    result = subprocess.run(command, capture_output=True, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    assert (result.stderr, result.stdout) == (b"", b"512 shapes agree\n")


# The macro alone gives vectors of 16 lanes, which the compiler then builds from narrower ones.
@pytest.mark.parametrize("flags", ["-march=native", "-mavx2 -mf16c", "-D__AVX512F__", ""])
def test_the_dot_micro_kernels_stay_inside_tiles_of_every_size(tmp_path, flags):
    """One could overrun a small tile and still give the right answer, so AddressSanitizer watches."""
    program = tmp_path / "dot_check"
    build = ["cc", "-O0", "-fsanitize=address", *flags.split(), HEADERS, "-o", program]
    probe = subprocess.run([*build, "-x", "c", "-"], input=b"int main(void) {}", capture_output=True)
    if probe.returncode:
        pytest.skip(f"needs a C compiler with AddressSanitizer and {flags}")
    subprocess.run([*build, DOT_CHECK, "-lm"], check=True)
    assert_dot_check_passes(program)


def test_the_dot_micro_kernels_run_on_aarch64(tmp_path):
    require(ARM_GCC, "qemu-aarch64")
    subprocess.run([ARM_GCC, "-O0", "-static", HEADERS, DOT_CHECK, "-o", tmp_path / "dot", "-lm"], check=True)
    assert_dot_check_passes("qemu-aarch64", tmp_path / "dot")


@pytest.fixture(scope="module", params=[torch.bfloat16, full(torch.float16), full(torch.float32)], ids=str)
def built_by_clang(request, tmp_path_factory):
    """A checkpoint, its model with every kernel built, and their C files."""
    require("clang")
    cache = tmp_path_factory.mktemp("kernels")
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=192, intermediate_size=128)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CC", "clang")
        monkeypatch.setenv("STREAMSCOPE_CACHE", str(cache))
        model = load_on(CpuDevice(), folder, request.param)
        bind_every_kernel(model, n_ctx=80)
    return folder, model, sorted(cache.glob("*.c"))


@pytest.mark.full
@pytest.mark.parametrize("fuse", [False, True])
def test_clang_gives_the_same_logits(device, built_by_clang, fuse):
    folder, by_clang, _ = built_by_clang

    def logits(model):
        ctx = Context(model, n_ctx=80, fuse=fuse)
        ctx.decode(some_tokens(70))
        ctx.decode([5])
        return ctx.get_logits_ith(-1)

    exact = logits(load_on(device, folder))
    usual_error = relative_error(logits(load_on(device, folder, by_clang.dtype)), exact)
    assert relative_error(logits(by_clang), exact) <= max(2 * usual_error, 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("command", [ARM_GCC, "cc -march=x86-64-v4", "clang -march=x86-64-v4"])
def test_every_kernel_and_the_stream_compile_for_other_processors(built_by_clang, tmp_path, command):
    require(command.split()[0])
    if "x86" in command and platform.machine() != "x86_64":
        pytest.skip("needs a compiler for x86-64")
    *_, sources = built_by_clang
    assert {"stream", "matvec_kernel", "draw_kernel"} <= {source.name.split("-")[0] for source in sources}
    build = [*command.split(), "-O1", "-Werror=implicit-function-declaration", HEADERS, "-c", *sources]
    subprocess.run(build, cwd=tmp_path, check=True)
