"""CUDA's errors reach Python as text, from torch or from Triton. This tells them apart, and adds remedies."""

import ctypes
import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton

from streamscope.runtime.cuda.requirements import find_driver
from streamscope.runtime.errors import DeviceUnavailableError, OutOfDeviceMemoryError

_FROM_CUDA = ("CUDA error", "CUDA out of memory", "Triton Error [CUDA]")
_UNREADABLE_CODE = ("kernel image", "unsupported toolchain", "driver version is insufficient")
_LESS_MEMORY = (
    "Use a smaller --context, --ubatch or model, fewer --stages, or a 16-bit --dtype; "
    "nvidia-smi shows what else is using the GPU."
)

pinned_memory: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # all of ours that is still in use


def cuda_cause(error: BaseException) -> str | None:
    """What CUDA said, without torch's advice. None if the error is not CUDA's."""
    first_line = str(error).partition("\n")[0]
    return first_line if first_line.startswith(_FROM_CUDA) else None


def explain(error: Exception, what: str) -> None:
    """Raise a clearer error, if this one has a known remedy. `what` was being allocated or loaded."""
    cause = cuda_cause(error) or ""
    if isinstance(error, triton.OutOfResources):
        raise DeviceUnavailableError(
            f"{what} needs more {error.name} than this GPU has: {error.required}, of {error.limit}. "
            "Use a 16-bit --dtype, or smaller tiles."
        ) from error
    if "out of memory" in cause:
        raise OutOfDeviceMemoryError(f"there is no GPU memory left for {what}. {_LESS_MEMORY}") from error
    if any(phrase in cause for phrase in _UNREADABLE_CODE):
        raise DeviceUnavailableError(
            f"the driver cannot load {what} ({cause}): {find_driver() or 'its version is unknown'}, "
            f"torch was built for {torch.version.cuda}, and Triton is {triton.__version__}. "
            "Update the driver, or install an older torch with its own Triton."
        ) from error


@contextmanager
def explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explain(error, what)
        raise


def cause_of_fault(error: RuntimeError, what: str) -> str:
    """An error of CUDA's with no known remedy is taken for a kernel's fault. Any other is raised."""
    explain(error, what)
    if not (cause := cuda_cause(error)):
        raise error
    _free_nothing_more()
    return cause


def _free_nothing_more() -> None:
    """Freeing makes CUDA calls too, and now they would fail. Each event and graph would print a warning,
    and pinned memory would abort the process before it had said what went wrong."""
    handles = [each for each in gc.get_objects() if type(each) in (torch.cuda.Event, torch.cuda.CUDAGraph)]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*handles, *pinned_memory]))  # not even at exit
