"""The host's clock times a launch. Events time the work."""

from time import perf_counter

import torch

x = torch.randn(2048, 2048, device="cuda")
x @ x  # the first run pays for loading the kernel
torch.cuda.synchronize()

start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
began = perf_counter()
start.record()
x @ x
end.record()
print(f"by the host's clock: {1000 * (perf_counter() - began):.2f} ms")

end.synchronize()
print(f"by events: {start.elapsed_time(end):.2f} ms")
