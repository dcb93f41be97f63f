"""What a script cannot do without a GPU. Each says so at the script's line, and says what to do instead."""

import os
from collections.abc import Callable
from inspect import signature
from typing import Any, NoReturn

import torch

from streamscope.emulator import memory
from streamscope.emulator.functions import tensors_in
from streamscope.emulator.gpu import unsupported
from streamscope.emulator.import_hooks import before, when_imported
from streamscope.emulator.storages import is_device_storage

_USE_TRITON = "Write the kernel in Triton or with torch's operations, or run the script on a GPU, as on Colab"
_ONE_PROCESS = (
    "Run the script as one process, with no torchrun and no DistributedDataParallel. "
    "The waits of a step are mostly the same"
)
_COUNT_MEMORY = "memory_allocated(), max_memory_allocated() and memory_summary() do work"
_INSTEAD = {
    **dict.fromkeys(["_compile_kernel", "ExternalStream", "current_blas_handle"], _USE_TRITON),
    **dict.fromkeys(["memory_snapshot", "_record_memory_history", "_dump_snapshot"], _COUNT_MEMORY),
    "utilization": "To see when the device works, save the run with --trace and open it with replay",
}


def error(what: str, instead: str) -> NotImplementedError:
    return NotImplementedError(f"{unsupported(what)}. {instead}.")


def cuda_source(what: str) -> NotImplementedError:
    return error(what, _USE_TRITON)


def several_processes(what: str) -> NotImplementedError:
    return error(f"{what}, which is for several processes,", _ONE_PROCESS)


def refusal(module: Any, name: str) -> Any:
    """What takes the place of a function or a class."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise error(f"{module.__name__}.{name}", _INSTEAD.get(name, "Leave that call out"))

    if not isinstance(theirs := getattr(module, name, None), type):
        return refuse
    # A class stays one, for annotations and `isinstance`.
    return type(name, (), {"__init__": refuse, "__module__": theirs.__module__})


def install() -> None:
    torch.cuda._compile_kernel = refusal(torch.cuda, "_compile_kernel")
    for name in ("_record_memory_history", "_dump_snapshot"):
        setattr(torch.cuda.memory, name, refusal(torch.cuda.memory, name))
    when_imported("torch.utils.cpp_extension", _refuse_cuda_sources)
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers would download CUDA C++ for its layers
    _refuse_several_processes()
    _refuse_what_would_differ()


def _refuse_if(owner: Any, name: str, find_error: Callable[[dict[str, Any]], Exception | None]) -> None:
    """`find_error` gets the call's arguments by name."""
    parameters = signature(getattr(owner, name))

    def check(*args: Any, **kwargs: Any) -> None:
        if found := find_error(parameters.bind(*args, **kwargs).arguments):
            raise found

    before(owner, name, check)


def _refuse_cuda_sources(cpp_extension: Any) -> None:
    def in_cuda(given: dict[str, Any]) -> Exception | None:
        files = str(given.get("sources", ""))
        has_cuda = given.get("cuda_sources") or given.get("with_cuda") or ".cu" in files
        return cuda_source("CUDA C++") if has_cuda else None

    for name in ("load", "load_inline"):
        _refuse_if(cpp_extension, name, in_cuda)


def _refuse_several_processes() -> None:
    def group(given: dict[str, Any]) -> Exception | None:
        """Gloo is for host tensors."""
        return None if given.get("backend") == "gloo" else several_processes("init_process_group")

    def share(storage: Any, *_: Any) -> None:
        if is_device_storage(storage):
            raise error("sending a device tensor to another process", "Send tensor.cpu()")

    if torch.distributed.is_available():
        _refuse_if(torch.distributed, "init_process_group", group)
    for name in ("spawn", "start_processes"):
        _refuse_if(torch.multiprocessing, name, lambda _: several_processes("torch.multiprocessing.spawn"))
    when_imported(
        "torch.distributed.launcher.api",
        lambda api: _refuse_if(api, "launch_agent", lambda _: several_processes("torchrun")),
    )
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        before(torch.UntypedStorage, name, share)


def _refuse_what_would_differ() -> None:
    """These would run, since our tensors are the CPU's to torch, but would not do what they do on a GPU."""

    def in_place(tensor: torch.Tensor, *_: Any) -> None:
        if memory.is_on_device(tensor):
            raise TypeError("apply_ and map_ are only implemented on CPU tensors")

    def export(mod: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        if any(map(memory.is_on_device, tensors_in((tuple(mod.parameters()), args, kwargs)))):
            raise error("torch.export of a module on the device", "Move it and its inputs with .cpu() first")

    before(torch.export, "export", export)
    for name in ("apply_", "map_", "map2_"):
        before(torch.Tensor, name, in_place)
