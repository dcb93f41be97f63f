"""With CUDA_LAUNCH_BLOCKING, each launch waits, so an error is raised by its own line."""

import os

os.environ["CUDA_LAUNCH_BLOCKING"] = "1"

import torch
from checks import raises

x, indices = torch.ones(4, device="cuda"), torch.tensor([9], device="cuda")
torch.cuda._sleep(100_000_000)
assert torch.cuda.current_stream().query()
with raises(RuntimeError, "device-side assert triggered"):
    x[indices]
