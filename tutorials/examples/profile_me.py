"""A training loop to profile. Arguments: how often it logs, and on a GPU a file for torch.profiler."""

import sys
from contextlib import nullcontext

import torch
from torch.profiler import ProfilerActivity, profile

log_every = int(sys.argv[1]) if len(sys.argv) > 1 else 1
file = sys.argv[2] if len(sys.argv) > 2 else None

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
inputs = torch.randn(1024, 1024, device="cuda")
targets = inputs.sum(dim=1, keepdim=True)

activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
with profile(activities=activities, with_stack=True) if file else nullcontext() as profiler:
    for step in range(1, 13):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % log_every == 0:
            print(f"step {step}: loss {loss.item():.1f}")
if profiler and file:
    profiler.export_chrome_trace(file)
