"""Every kernel that a model launches on a GPU, found by preparing its real contexts with no GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from streamscope.llama.config import Config
from streamscope.llama.context import Context
from streamscope.llama.errors import DownloadError
from streamscope.llama.loading.config import read_config
from streamscope.llama.loading.hub import Progress
from streamscope.llama.loading.loader import locate
from streamscope.llama.loading.presets import PRESETS
from streamscope.llama.model import Model
from streamscope.llama.sampling import Sampler
from streamscope.llama.weights import upload_weights
from streamscope.runtime.cuda.compiled import Compiled, DryRunDevice, compile_for
from streamscope.runtime.launch import Launch
from streamscope.serving.engine import Engine


@dataclass
class Variant:
    """A kernel with one set of constants and types, and the steps of the model that launch it."""

    launch: Launch
    steps: list[str]
    compiled: Compiled | None = None

    @property
    def name(self) -> str:
        return str(self.launch.kernel.__name__)


def config_of(model: str, progress: Progress) -> Config:
    try:
        return PRESETS.get(model) or read_config(locate(model, progress))
    except DownloadError as error:  # the built-in shapes need no download
        raise DownloadError(f"{error}\nOr name a built-in model: {', '.join(PRESETS)}") from error


def hollow_model(
    config: Config, device: DryRunDevice, dtype: torch.dtype | None = None, quantization: str = "auto"
) -> Model:
    """Weights with shapes and no values. One layer will do, since all launch the same kernels."""
    config, dtype = replace(config, n_layers=1), device.choose_dtype(dtype, torch.bfloat16)
    weights = upload_weights(
        config, lambda name, shape: device.empty(shape, dtype), device, dtype, quantization
    )
    return Model(config, weights, device, dtype, quantization=quantization)


def bind_every_kernel(model: Model, n_ctx: int = 2048) -> None:
    list(every_context(model, n_ctx))
    Engine(model, cache_tokens=n_ctx, fuse=True)


def every_context(model: Model, n_ctx: int = 2048) -> Iterator[Context]:
    """Between them these launch all that any context can. Making one binds its kernels."""
    sampler = Sampler(temperature=1.0, top_k=2, top_p=0.9, seed=0)
    yield Context(model, n_ctx=n_ctx)
    yield Context(model, n_ctx=n_ctx, fuse=True, sampler=sampler)
    yield Context(model, n_ctx=n_ctx, embeddings=True, pooling="mean")


def variants_among(launches: Sequence[Launch]) -> list[Variant]:
    """In the order of their first launch."""
    variants: dict[tuple[Any, ...], Variant] = {}
    for launch in launches:
        types = (arg.dtype if isinstance(arg, torch.Tensor) else type(arg) for arg in launch.args)
        key = (launch.kernel.__name__, *launch.constants.values(), *types)
        steps = variants.setdefault(key, Variant(launch, [])).steps
        if launch.label.name not in steps:
            steps.append(launch.label.name)
    return list(variants.values())


def survey(
    config: Config, capability: int, dtype: torch.dtype | None = None, quantization: str = "auto"
) -> list[Variant]:
    device = DryRunDevice(capability)
    bind_every_kernel(hollow_model(config, device, dtype, quantization))
    return variants_among(device.launches)


def named(variants: Sequence[Variant], name: str) -> list[Variant]:
    """Those of the kernel, or of the step, with that name."""
    if found := [each for each in variants if each.name in (name, f"{name}_kernel") or name in each.steps]:
        return found
    known = ", ".join(dict.fromkeys(variant.name.removesuffix("_kernel") for variant in variants))
    raise ValueError(f"the model launches no kernel or step named {name!r}. Its kernels are: {known}")


def compile_all(variants: Sequence[Variant], capability: int, progress: Progress) -> None:
    for i, variant in enumerate(variants):
        progress(f"Compiling {variant.name} for sm_{capability}", i / len(variants))
        variant.compiled = compile_for(capability, variant.launch)
