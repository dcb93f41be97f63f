"""Solution: fix a graph with a frozen position."""

from collections.abc import Callable

import torch


class GraphedStep:
    def __init__(self, layers: Callable[[torch.Tensor], torch.Tensor], cache: torch.Tensor) -> None:
        """`layers` queues many small kernels. `cache` is [positions, width], on the device."""
        self.x = torch.zeros(cache.shape[1], device="cuda")
        self.position = torch.zeros(1, dtype=torch.int64, device="cuda")
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            cache[self.position] = layers(self.x)

    def step(self, x: torch.Tensor, position: int) -> None:
        """Queue `cache[position] = layers(x)`."""
        self.x.copy_(x)
        self.position.fill_(position)
        self.graph.replay()


if __name__ == "__main__":
    cache = torch.zeros(4, 3, device="cuda")
    graphed = GraphedStep(lambda x: (x + 1) * 2, cache)
    for position in range(4):
        graphed.step(torch.full((3,), float(position), device="cuda"), position)
    print(cache.tolist(), "should have rows of 2, 4, 6 and 8")
