"""A mistake: the host reads a copy's destination before the copy has run. One line fixes it."""

import torch

ones = torch.ones(2048, 2048, device="cuda")
answer = torch.zeros(4, pin_memory=True)

product = ones @ ones
answer.copy_(product[0, :4], non_blocking=True)
print("too early:", answer.tolist())

torch.cuda.synchronize()
print("after the wait:", answer.tolist())
