"""An index out of range arrives late, and stays."""

import torch
from checks import keep_busy, raises

x, indices = torch.ones(4, device="cuda"), torch.tensor([9], device="cuda")
x[indices - 9] + 1  # loads the kernels
keep_busy()
y = x[indices] + 1
for call in (torch.cuda.synchronize, lambda: x + 1, x.cpu):
    with raises(RuntimeError, "CUDA error: device-side assert triggered"):
        call()
