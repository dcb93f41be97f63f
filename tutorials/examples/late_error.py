"""An index is out of range, and a later line raises. Try it again with CUDA_LAUNCH_BLOCKING=1."""

import traceback

import torch

table = torch.randn(10, 4, device="cuda")
ids = torch.tensor([3, 12], device="cuda")

try:
    rows = table[ids]  # the mistake
    total = rows.sum()
    print(total.item())
except RuntimeError as error:
    print("raised by:", traceback.extract_tb(error.__traceback__)[0].line)
