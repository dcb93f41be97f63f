"""Solution: run ahead, with two buffers."""

from collections.abc import Callable
from itertools import count

import torch


def generate_ahead(
    token: torch.Tensor,  # one int64 on the device, which is not emitted
    step: Callable[[torch.Tensor], torch.Tensor],  # queues a pass, and gives the next token in a new tensor
    emit: Callable[[int], bool],  # takes each new token on the host, and says whether to go on
) -> None:
    buffers = [torch.zeros(1, dtype=torch.int64, pin_memory=True) for _ in range(2)]
    copied = [torch.cuda.Event() for _ in range(2)]
    for i in count():
        newer, older = i % 2, (i - 1) % 2
        token = step(token)
        buffers[newer].copy_(token, non_blocking=True)
        copied[newer].record()
        if i > 0:
            copied[older].synchronize()
            if not emit(int(buffers[older])):
                return


if __name__ == "__main__":
    weights = torch.ones(1024, 1024, device="cuda")

    def count_up(token: torch.Tensor) -> torch.Tensor:
        return token + (weights @ weights).sign()[0, :1].long()

    def show(token: int) -> bool:
        print(token)
        return token < 6

    generate_ahead(torch.zeros(1, dtype=torch.int64, device="cuda"), count_up, show)
