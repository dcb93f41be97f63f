"""A token that stays on the device lets the host queue the next pass before this one has run."""

import torch

weights = torch.randn(4096, 4096, device="cuda")

token, through_host = 1, []
for _ in range(6):
    token = int((weights[token] @ weights).argmin())  # waits, and then the queue is empty
    through_host.append(token)

on_device = [torch.ones(1, dtype=torch.int64, device="cuda")]
for _ in range(6):
    on_device.append((weights[on_device[-1]] @ weights).argmin(dim=1))  # only queues

print(through_host)
print(torch.cat(on_device[1:]).tolist())
