"""Each kernel of the forward pass, beside the torch code that does the same."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from streamscope.benchmarks.engines import seconds
from streamscope.llama.batch import HEADER_SIZE, Inputs
from streamscope.llama.buffers import Activations, Outputs
from streamscope.llama.forward import forward
from streamscope.llama.kv_cache import ContiguousCache, KVCache
from streamscope.llama.model import Model
from streamscope.runtime.cuda.current import on_stream
from streamscope.runtime.cuda.graphs import capture
from streamscope.runtime.launch import Launch


class Pair(NamedTuple):
    """Each function runs all of a pass's launches of one kernel, so that weights come from memory."""

    name: str
    n_launches: int
    ours: Callable[[], float]
    torch: Callable[[], float]


def pairs(model: Model, n_tokens: int, depth: int) -> Iterator[Pair]:
    device, c = model.device, model.config
    a, kv_cache = Activations.allocate(model, n_tokens), KVCache(model, depth + n_tokens, 1)
    packed = torch.zeros(HEADER_SIZE + n_tokens, dtype=torch.int32)
    packed[0] = depth
    inputs = Inputs.unpack(device.upload(packed), n_tokens, 0)
    contiguous = ContiguousCache(kv_cache, inputs, a.partials)
    caches = contiguous.layers
    activations = [tensor for tensor in vars(a).values() if isinstance(tensor, torch.Tensor)]
    for tensor in [*activations, *(cache.keys for cache in caches), *(cache.values for cache in caches)]:
        device.fill(tensor, torch.zeros(()))  # arbitrary bits would be slow subnormals and NaNs

    launches: dict[str, list[Launch]] = defaultdict(list)
    no_outputs = Outputs(inputs.output_rows)
    for launch in forward(model, range(c.n_layers), inputs.tokens, a, contiguous, no_outputs, model.tiles):
        name = launch.kernel.__name__.removesuffix("_kernel")
        launches[name.replace("merge_", "split_")].append(launch)  # torch does both halves in one call

    def attention(launch: Launch) -> object:
        keys, values = (t[None, :, : depth + n_tokens] for t in caches[launch.label.layer or 0][:2])
        q = a.q.transpose(0, 1)[None]
        return functional.scaled_dot_product_attention(
            q, keys, values, is_causal=n_tokens > 1, enable_gqa=True
        )

    def rope(launch: Launch) -> object:
        heads, cells = a.qkv.view(n_tokens, -1, c.head_dim), slice(depth, depth + n_tokens)
        x, y = heads[:, : -c.n_kv_heads].chunk(2, -1)
        cos, sin = (table[cells, None] for table in kv_cache.angles[0])
        rotated = torch.cat([x * cos - y * sin, x * sin + y * cos], -1)
        cache = caches[launch.label.layer or 0]
        cache.keys[:, cells] = rotated[:, c.n_heads :].transpose(0, 1)
        cache.values[:, cells] = heads[:, -c.n_kv_heads :].transpose(0, 1)
        return a.q.copy_(rotated[:, : c.n_heads])

    def product(launch: Launch) -> object:
        return functional.linear(*(launch.arguments[name] for name in ("x_ptr", "weight_ptr", "bias_ptr")))

    in_torch: dict[str, Callable[[Launch], object]] = {
        "embedding": lambda launch: functional.embedding(
            inputs.tokens, launch.arguments["table_ptr"]
        ).float(),
        "rmsnorm": lambda launch: (
            functional.rms_norm(a.x, a.x.shape[1:], eps=c.norm_eps) * launch.arguments["weight_ptr"]
        ),
        "swiglu": lambda _: functional.silu(a.gate_up[:, : c.ffn_size]) * a.gate_up[:, c.ffn_size :],
        "add": lambda _: a.x.add_(a.delta),
        "rope": rope,
        **dict.fromkeys(["matvec", "matmul"], product),
        **dict.fromkeys(["split_attention", "flash_attention"], attention),
    }
    stream, wait_for_torch = device.stream(), partial(_wait_for_torch, model)
    for name, each in launches.items():
        kernels = device.bind_all(each)
        device.warm_up(kernels)
        jobs = [launch for launch in each if "merge" not in launch.kernel.__name__]
        ours = partial(seconds, partial(stream.replay, device.capture(kernels)), stream.synchronize)
        theirs = partial(
            seconds, launched_alike(model, partial(_for_each, in_torch[name], jobs)), wait_for_torch
        )
        if n_tokens == 1:
            ours, theirs = partial(_second_time, ours), partial(_second_time, theirs)
        yield Pair(name, len(jobs), ours, theirs)


def launched_alike(model: Model, run: Callable[[], object]) -> Callable[[], object]:
    """Our side is a graph. On a GPU torch's must be one too, or it would be timed at the speed of Python."""
    if model.device.kind != "cuda":
        return run
    with on_stream(stream := torch.cuda.Stream(model.device.memory)):
        run()  # libraries set themselves up in their first call on a stream, which a capture forbids
    stream.synchronize()
    return capture([run], stream).replay


def matmul_meter(model: Model) -> Callable[[], float]:
    """Gives torch's GFLOP/s on large matrices: in the model's dtype on a GPU, and in fp32 on `cpu`."""
    size, dtype = (8192, model.dtype) if model.device.kind == "cuda" else (1536, torch.float32)
    x = torch.randn(size, size, dtype=dtype, device=model.device.memory)
    once = partial(seconds, lambda: x @ x, partial(_wait_for_torch, model))
    return lambda: 2 * size**3 / 1e9 / min(once() for _ in range(4))


def _second_time(run: Callable[[], float]) -> float:
    """A token's small kernels take less time than sleeping threads need to wake."""
    run()
    return run()


def _for_each(run: Callable[[Launch], object], launches: list[Launch]) -> None:
    for launch in launches:
        run(launch)


def _wait_for_torch(model: Model) -> None:
    if model.device.kind == "cuda":
        torch.cuda.synchronize(model.device.memory)
