"""A graph replays its kernels in one launch. Its addresses are frozen: copy new input into the old tensor."""

import torch

x = torch.zeros(1024, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):  # nothing runs in here
    y = x
    for _ in range(100):
        y = y + 1

for value in (1.0, 2.0, 3.0):
    x.fill_(value)
    graph.replay()
    print(y[0].item())
