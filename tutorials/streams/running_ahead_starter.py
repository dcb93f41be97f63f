"""Puzzle: run ahead, with two buffers.

Queue the next step before you wait for a token, and emit the token without waiting for that step.
At the end, at most one step may be thrown away.

`streamscope check` on this file grades it, and `streamscope run` shows what it does. It may have any name.
"""

from collections.abc import Callable

import torch


def generate_ahead(
    token: torch.Tensor,  # one int64 on the device, which is not emitted
    step: Callable[[torch.Tensor], torch.Tensor],  # queues a pass, and gives the next token in a new tensor
    emit: Callable[[int], bool],  # takes each new token on the host, and says whether to go on
) -> None:
    buffer = torch.zeros(1, dtype=torch.int64, pin_memory=True)
    while True:  # TODO: the device is idle from this wait until the next step
        token = step(token)
        buffer.copy_(token, non_blocking=True)
        torch.cuda.synchronize()
        if not emit(int(buffer)):
            return


if __name__ == "__main__":
    weights = torch.ones(1024, 1024, device="cuda")

    def count_up(token: torch.Tensor) -> torch.Tensor:
        return token + (weights @ weights).sign()[0, :1].long()

    def show(token: int) -> bool:
        print(token)
        return token < 6

    generate_ahead(torch.zeros(1, dtype=torch.int64, device="cuda"), count_up, show)
