"""Triton's launches queue on the current stream, and its driver answers what the tutorials ask."""

import torch
import triton
import triton.language as tl
from checks import keep_busy, raises


@triton.jit
def scale(out_ptr, x_ptr, n, factor, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offsets, factor * tl.load(x_ptr + offsets, mask=offsets < n), mask=offsets < n)


driver = triton.runtime.driver.active
device = driver.get_active_torch_device()
x = torch.arange(1000.0, device=device)
out = torch.empty_like(x)
assert x.device == device and driver.get_current_target().backend == "cuda"
assert driver.utils.get_device_properties(device.index)["warpSize"] == 32

compiled = scale.warmup(out, x, 1000, 2.0, BLOCK=256, grid=(1,))
compiled._init_handles()
assert compiled.n_regs > 0 and compiled.metadata.shared >= 0
compiled[4, 1, 1](out, x, 1000, 2.0, 256)
assert out[-1].item() == 1998

scale[(4,)](out, x, 1000, 2.0, BLOCK=256), x.add_(0)
keep_busy()
x.add_(1)
scale[(4,)](out, x, 1000, 3.0, BLOCK=256)
assert not torch.cuda.current_stream().query()
assert out[-1].item() == 3000

with raises(ValueError, r"Pointer argument.*cannot be accessed from Triton \(cpu tensor\?\)"):
    scale[(4,)](out, torch.ones(1000), 1000, 3.0, BLOCK=256)
pinned = torch.ones(1000, pin_memory=True)
scale[(4,)](out, pinned, 1000, 3.0, BLOCK=256)
assert out[-1].item() == 3

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    scale[(4,)](x, x, 1000, 2.0, BLOCK=256)
graph.replay(), graph.replay()
assert x[0].item() == 4

tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], key=["n"])(scale)
tuned[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](out, x, 1000, 0.5)
assert out[0].item() == 2 and len(tuned.configs_timings) == 2
assert triton.testing.do_bench(lambda: torch.cuda._sleep(30_000_000), 1, 1) > 5
