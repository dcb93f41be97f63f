"""Says at the start what the `cuda` device lacks, which torch or Triton would say later, or not at all."""

import ctypes
import os
import shutil
import subprocess
import sysconfig
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from streamscope.runtime.cuda.targets import TARGETS
from streamscope.runtime.errors import DeviceUnavailableError

_USE_CPU = "Use --device cpu, which runs the same kernels asynchronously without a GPU."
_FIRST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA


class Driver(NamedTuple):
    cuda: tuple[int, int]  # the newest version that it supports
    n_gpus: int

    def __str__(self) -> str:
        return f"the NVIDIA driver supports CUDA {self.cuda[0]}.{self.cuda[1]}"


def find_driver(library: str = "libcuda.so.1") -> Driver | None:
    """Asks the driver itself, since a torch that cannot use a GPU only says that there is none."""
    version, n_gpus = ctypes.c_int(), ctypes.c_int()
    try:
        cuda = ctypes.CDLL(library)
    except OSError:
        return None
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(n_gpus))
    return Driver((version.value // 1000, version.value % 1000 // 10), n_gpus.value)


def torch_has_gpu() -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA initialization")  # we say it ourselves, with the remedy
        return torch.cuda.is_available() and not torch.version.hip


def unusable_gpu(index: int = 0) -> str | None:
    """If there is an NVIDIA GPU that cannot be used: why not, and the remedy."""
    if torch_has_gpu():
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor >= min(TARGETS):
            return None
        return (
            f"{torch.cuda.get_device_name(index)} is sm_{major}{minor}, and the kernels need "
            f"sm_{min(TARGETS)} (a T4 or an RTX 20) or later."
        )
    if not (driver := find_driver()) or not driver.n_gpus:
        return None
    if torch.version.cuda is None:
        return (
            f"there is an NVIDIA GPU, but torch {torch.__version__} was built without CUDA. "
            "To get the CUDA build, run: pip install --force-reinstall torch"
        )
    if (needed := int(torch.version.cuda.split(".")[0])) > driver.cuda[0]:
        release = f" to {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else ""
        return (
            f"{driver}, which is too old for torch {torch.__version__} (CUDA {torch.version.cuda}). "
            f"Update the driver{release}, or install a torch that was built for CUDA {driver.cuda[0]}."
        )
    return f"{driver} and finds a GPU, but torch cannot start on it. See whether nvidia-smi reports a fault."


def check_requirements(index: int) -> None:
    if torch_has_gpu() and index >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no cuda:{index}: this machine has {count} GPU(s), numbered from 0")
    if problem := unusable_gpu(index):
        raise DeviceUnavailableError(f"device cuda is not available: {problem}\n{_USE_CPU}")
    if not torch_has_gpu():
        cause = "no NVIDIA driver is installed"
        if find_driver():
            cause = "the NVIDIA driver finds no GPU (see nvidia-smi and CUDA_VISIBLE_DEVICES)"
        raise ValueError(f"device cuda is not available: {cause}. {_USE_CPU}")
    _check_launcher()


def _check_launcher() -> None:
    """Triton launches through a Python extension, which it builds on the spot and links to the driver."""
    import triton  # only here, since `run` asks this file for a GPU on systems that have no Triton

    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise DeviceUnavailableError(
            "Triton needs a C compiler to launch kernels. Install one (Debian, Ubuntu: apt install gcc), "
            "or name yours in CC."
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's differs
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        raise DeviceUnavailableError(
            "Triton needs Python's headers to launch kernels (Debian, Ubuntu: apt install python3-dev)."
        )
    try:
        triton.runtime.driver.active.get_current_device()
    except (AssertionError, ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        cause = str(error).partition("\n")[0]
        raise DeviceUnavailableError(
            f"Triton cannot build its launcher: {cause}\nIt needs a C compiler that works, and libcuda.so.1: "
            "run ldconfig as root, or name that library's folder in TRITON_LIBCUDA_PATH."
        ) from error
