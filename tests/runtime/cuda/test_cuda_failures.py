"""Each way for a GPU to be unusable gets a message with the remedy."""

import subprocess
import sys

import pytest
import torch
import triton

from streamscope.cli.checkup import device_names, examine
from streamscope.kernels.add import add
from streamscope.kernels.embedding import embedding
from streamscope.kernels.tiles import TILES
from streamscope.llama import Context
from streamscope.runtime.cuda import failures, requirements
from streamscope.runtime.cuda.requirements import Driver, find_driver
from streamscope.runtime.devices import open_device
from streamscope.runtime.errors import DeviceUnavailableError, KernelFaultError, OutOfDeviceMemoryError
from streamscope.runtime.launch import Label
from support import ROOT
from support.checkpoints import load_on
from support.cuda_double import CUDAGraph, cuda_double
from support.devices import GPU

FAKE_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuInit(unsigned flags) { return %d; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
"""


@pytest.mark.parametrize(("status", "n_gpus"), [(0, 2), (100, 0)])
def test_the_driver_is_asked_directly(tmp_path, status, n_gpus):
    library = str(tmp_path / "libfake.so")
    assert find_driver(library) is None
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", library], input=(FAKE_DRIVER % status).encode(), check=True
    )
    assert find_driver(library) == Driver((12, 4), n_gpus)


def machine(monkeypatch, driver, torch_cuda):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(requirements, "find_driver", lambda: driver)


@pytest.mark.parametrize(
    ("torch_cuda", "message"),
    [
        (None, "built without CUDA.*pip install"),
        ("13.0", r"supports CUDA 12\.4, which is too old.*Update the driver to 580.*built for CUDA 12"),
        ("12.8", "torch cannot start.*nvidia-smi"),
    ],
)
def test_a_gpu_that_torch_cannot_use(monkeypatch, caplog, torch_cuda, message):
    machine(monkeypatch, Driver((12, 4), 1), torch_cuda)
    with pytest.raises(DeviceUnavailableError, match=message):
        open_device("cuda")
    assert open_device("auto").kind == "cpu"
    assert caplog.messages == [f"streamscope: running on cpu: {requirements.unusable_gpu()}"]


@pytest.mark.parametrize(
    ("driver", "message"), [(None, "no NVIDIA driver"), (Driver((13, 0), 0), "finds no GPU")]
)
def test_with_no_gpu_auto_says_nothing(monkeypatch, caplog, driver, message):
    machine(monkeypatch, driver, "13.0")
    with pytest.raises(ValueError, match=f"{message}.*--device cpu"):
        open_device("cuda")
    assert (open_device("auto").kind, caplog.messages) == ("cpu", [])


def test_a_gpu_that_is_too_old():
    with cuda_double(61):
        with pytest.raises(DeviceUnavailableError, match="is sm_61, and the kernels need sm_75"):
            open_device("cuda")
        assert open_device("auto").kind == "cpu"


@pytest.mark.parametrize(("capability", "dtype"), [(75, torch.float16), (80, torch.bfloat16)])
def test_the_dtype_follows_the_capability_and_a_t4_is_told_why(caplog, capability, dtype):
    with cuda_double(capability):
        device = open_device("cuda")
        assert device.choose_dtype(torch.bfloat16, torch.float32) == torch.bfloat16
        assert device.choose_dtype(None, torch.float32) == torch.float32
        assert [device.choose_dtype(None, torch.bfloat16) for _ in range(2)] == [dtype] * 2
        assert len(caplog.messages) == (capability == 75)
        said = [caplog.text, device.describe(), " ".join(examine("cuda:0").notes)]
    assert ["not officially support" in text for text in said] == [capability == 75] * 3


@pytest.mark.parametrize(
    "error",
    [
        AssertionError("libcuda.so cannot found!\nPlease make sure GPU is set up"),
        ImportError("libcuda.so.1: cannot open shared object file"),
    ],
)
def test_a_driver_library_that_triton_cannot_find(monkeypatch, error):
    with cuda_double():
        monkeypatch.setattr(triton.runtime.driver.active, "get_current_device", raising(error))
        with pytest.raises(DeviceUnavailableError, match=r"launcher: libcuda.so.*\n.*TRITON_LIBCUDA_PATH"):
            open_device("cuda")


def test_running_out_of_memory_in_decode_leaves_the_context_usable(small):
    with cuda_double() as cuda:
        model = load_on(open_device("cuda"), small)
        ctx = Context(model, n_ctx=64)
        cuda.largest_allocation = 20_000
        with pytest.raises(OutOfDeviceMemoryError, match=r"no GPU memory left for a buffer of .*--context"):
            Context(model)
        with pytest.raises(OutOfDeviceMemoryError, match=r"cannot pin 70\.5 KiB.*--copy pageable"):
            ctx.decode([1] * 60, outputs=[True] * 60)
        ctx.decode([1, 2])
        assert ctx.get_logits_ith(-1).isfinite().all()


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_running_out_of_memory_in_a_graph_is_not_called_a_fault(small, monkeypatch):
    with cuda_double():
        monkeypatch.setattr(CUDAGraph, "replay", raising(RuntimeError("CUDA error: out of memory")))
        ctx = Context(model := load_on(open_device("cuda"), small), n_ctx=8)
        with pytest.raises(OutOfDeviceMemoryError, match="for a launch"):
            ctx.decode([1])
        monkeypatch.setattr(CUDAGraph, "capture_begin", raising(RuntimeError("CUDA error: out of memory")))
        with pytest.raises(OutOfDeviceMemoryError, match="for a CUDA graph"):
            Context(model, n_ctx=8)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            RuntimeError("Triton Error [CUDA]: device kernel image is invalid"),
            r"cannot load add_kernel.*supports CUDA 12\.4.*Update the driver",
        ),
        (triton.OutOfResources(99999, 65536, "shared memory"), "more shared memory.*99999, of 65536.*16-bit"),
    ],
)
def test_a_kernel_that_cannot_be_loaded(monkeypatch, error, message):
    monkeypatch.setattr(failures, "find_driver", lambda: Driver((12, 4), 1))
    monkeypatch.setattr(triton.compiler.CompiledKernel, "_init_handles", raising(error))
    with cuda_double():
        device = open_device("cuda")
        x = device.empty((8,), torch.float32)
        with pytest.raises(DeviceUnavailableError, match=message):
            device.bind(add(Label("add"), x, x, TILES["cuda"]))


def test_a_fault_in_the_warm_up_is_called_one():
    with cuda_double():
        device = open_device("cuda")
        rows, far_outside = device.upload(torch.ones(1, 4)), device.upload(torch.tensor([1 << 50]))
        with pytest.raises(KernelFaultError, match=r"illegal memory access.*first run.*--device cpu"):
            device.warm_up([device.bind(embedding(Label("wild"), rows, rows, far_outside, TILES["cuda"]))])


FAULTY = """
import gc, sys, torch
from contextlib import ExitStack
from streamscope.kernels.embedding import embedding
from streamscope.kernels.tiles import TILES
from streamscope.runtime.devices import open_device
from streamscope.runtime.errors import KernelFaultError
from streamscope.runtime.launch import Label
from streamscope.tracing.recorder import Recorder

def fault():
    with Recorder(lambda records: None) as recorder:
        (device := open_device("cuda")).trace(recorder)
        rows, token = device.upload(torch.ones(1, 4)), device.upload(torch.tensor([0]))
        device.warm_up([kernel := device.bind(embedding(Label("wild"), rows, rows, token, TILES["cuda"]))])
        stream, far_outside = device.stream(), device.host_buffer((1,), torch.int64)
        far_outside.tensor[0] = 1 << 50
        stream.copy("token", token, far_outside)
        stream.replay(device.capture([kernel]))
        stream.record().synchronize()

with ExitStack() as stack:
    if sys.argv[1] == "cuda-double":
        from support.cuda_double import cuda_double
        cuda = stack.enter_context(cuda_double())
    try:
        fault()
    except KernelFaultError as error:
        print(error)
if sys.argv[1] == "cuda-double":
    cuda.fault.__traceback__ = None  # which would keep everything alive
gc.collect()
"""


@pytest.mark.parametrize("where", ["cuda-double", GPU])
def test_after_a_fault_the_process_says_so_and_ends_in_order(where):
    """A process of its own, since it can never use the GPU again."""
    result = subprocess.run(
        [sys.executable, "-c", FAULTY, where], cwd=ROOT / "tests", capture_output=True, text=True
    )
    assert (result.returncode, "CUDA warning" in result.stderr) == (0, False), result.stderr
    assert "known to have finished" in result.stdout


def test_the_doctor_runs_a_kernel_on_each_gpu_and_checks_its_result(monkeypatch):
    with cuda_double() as cuda:
        assert device_names() == ["cuda:0", "cpu", "interpreter"]
        assert examine("cuda:0").works
        assert [kernel.name for kernel in cuda.compiled.values()] == ["add_kernel"]
        monkeypatch.setattr(CUDAGraph, "replay", lambda self: None)
        finding = examine("cuda:0")
    assert not finding.works
    assert "4999 of its 5000 sums are wrong" in finding.notes[0]
