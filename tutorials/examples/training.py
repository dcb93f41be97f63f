"""A training loop. Only the line that prints makes the host wait, so it prints rarely."""

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
inputs = torch.randn(512, 256, device="cuda")
targets = inputs.sum(dim=1, keepdim=True)

for step in range(1, 31):
    with torch.cuda.nvtx.range("forward"):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
    with torch.cuda.nvtx.range("backward"):
        optimizer.zero_grad()
        loss.backward()
    with torch.cuda.nvtx.range("optimizer"):
        optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.1f}")
