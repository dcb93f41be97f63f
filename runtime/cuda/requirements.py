"""Says at the start what the `cuda` device lacks, which Triton would only find out at the first launch."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from streamscope.runtime.errors import DeviceUnavailableError


def check_requirements(index: int) -> None:
    if not torch.cuda.is_available():
        cause = (
            f"torch {torch.__version__} was built without CUDA"
            if torch.version.cuda is None
            else f"torch finds no NVIDIA GPU with a driver for CUDA {torch.version.cuda} (see nvidia-smi)"
        )
        raise ValueError(
            f"device cuda is not available: {cause}. Use --device cpu, which runs the same kernels "
            "asynchronously without a GPU."
        )
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"there is no cuda:{index}: this machine has {count} GPU(s), numbered from 0")
    # Triton builds its launcher as a Python extension.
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
