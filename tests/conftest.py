import gc
import os
from functools import cache

import pytest
import torch

from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.llama.errors import DownloadError
from streamscope.llama.loading.loader import locate
from streamscope.runtime.cpu.device import CpuDevice
from streamscope.runtime.devices import open_device
from streamscope.runtime.errors import DeviceUnavailableError
from streamscope.tracing.tracer import Tracer

pytest.register_assert_rewrite("support")

from support.checkpoints import write_checkpoint, write_tokenizer  # noqa: E402
from support.cuda_double import cuda_double  # noqa: E402
from support.cuda_shuffle import ShuffledCpuDevice, gpu_tiles_on_cpu  # noqa: E402
from support.devices import streams_made  # noqa: E402
from support.recordings import every_recording_checked  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are marked `full`")
    parser.addoption("--only-device", metavar="NAME", help="run only the tests that are given this device")
    parser.addoption("--require-gpu", action="store_true", help="without a GPU, stop instead of skipping")
    parser.addoption("--shard", default="1/1", metavar="I/N", help="run only the Ith test of every N")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("torch finds no GPU: `streamscope doctor` says why")
    config.addinivalue_line("markers", "full: too slow for `make test`; run by `make test-full`")
    os.environ.setdefault("STREAMSCOPE_CACHE", str(config.rootpath / "build" / "test-kernels"))
    os.environ["XDG_STATE_HOME"] = str(config.rootpath / "build" / "test-state")  # the lessons' ticks


@pytest.hookimpl(trylast=True)  # after -m and -k, so that the shards come out even
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        is_too_slow = item.get_closest_marker("full") and not config.getoption("--full")
        lacks_the_mock = item.get_closest_marker("mock_cuda") and "MOCK_CUDA_NOTES" not in os.environ
        return not (is_too_slow or lacks_the_mock) and config.getoption("--only-device") in (None, device)

    shard, n_shards = map(int, config.getoption("--shard").split("/"))
    chosen = dict.fromkeys([item for item in items if is_wanted(item)][shard - 1 :: n_shards])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()  # or every collection walks all of torch and transformers


@pytest.fixture(autouse=True)
def _nothing_impossible_is_recorded():
    with pytest.MonkeyPatch.context() as monkeypatch, every_recording_checked(monkeypatch):
        yield


@cache
def _cpu(checked):
    return CpuDevice(checked=checked)


@pytest.fixture
def device(request):
    """The device that `support.devices.on` names; `cpu` by default."""
    name = getattr(request, "param", "cpu")
    if name.startswith("cuda-double"):
        seed = name.removeprefix("cuda-double").removeprefix("-seed-")
        with cuda_double(seed=int(seed) if seed else None):
            yield open_device("cuda")
    elif name.startswith("cpu-as-"):
        with gpu_tiles_on_cpu(name.removeprefix("cpu-as-")):
            yield ShuffledCpuDevice()
    elif name in ("cpu", "cpu-checked"):
        device = _cpu(checked=name == "cpu-checked")
        yield device
        device.trace(Tracer())
    elif name == "cuda":
        yield open_device(name)
    else:
        try:
            device = open_device(name)
        except DeviceUnavailableError as error:
            pytest.skip(str(error))
        yield device


@pytest.fixture
def streams(monkeypatch):
    """How a test finds the streams of a context."""
    return streams_made(monkeypatch)


@pytest.fixture
def checked_cpu():
    return _cpu(checked=True)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A two-layer checkpoint with a tokenizer. Do not change it."""
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("small")))


@pytest.fixture(scope="session")
def real_model():
    """The folder of the real model."""
    try:
        files = locate(DEFAULT_MODEL)
        for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
            files.require(name)
        return files.require("model.safetensors").parent
    except DownloadError as error:
        pytest.skip(f"needs the Hugging Face hub: {str(error).splitlines()[0]}")
