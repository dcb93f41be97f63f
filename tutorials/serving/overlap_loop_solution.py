"""Solution: a server's loop that keeps the device busy."""

from collections.abc import Callable

import torch


def overlap_loop(
    schedule: Callable[[], list[int]],  # the next batch. If it is empty, there may be one after an `update`
    forward: Callable[[torch.Tensor], torch.Tensor],  # queues a pass over an int64 batch on the device
    update: Callable[[list[int]], None],  # takes a pass's result on the host: one token for each of the batch
    most_tokens: int,  # in a batch
) -> None:
    inputs = [torch.zeros(most_tokens, dtype=torch.int64, pin_memory=True) for _ in range(2)]
    outputs = [torch.zeros(most_tokens, dtype=torch.int64, pin_memory=True) for _ in range(2)]
    previous, turn = None, 0
    while (batch := schedule()) or previous:
        launched = None
        if batch:
            source, result = inputs[turn][: len(batch)], outputs[turn][: len(batch)]
            source[:] = torch.tensor(batch)
            result.copy_(forward(source.to("cuda", non_blocking=True)), non_blocking=True)
            arrived = torch.cuda.Event()
            arrived.record()
            launched, turn = (result, arrived), 1 - turn
        if previous:
            result, arrived = previous
            arrived.synchronize()
            update(result.tolist())
        previous = launched


if __name__ == "__main__":
    batches = [[n] * (1 + n % 3) for n in range(12)]

    def add_one(tokens: torch.Tensor) -> torch.Tensor:
        torch.cuda._sleep(3_000_000)  # a kernel of so many cycles, in place of the model's
        return tokens + 1

    overlap_loop(lambda: batches.pop(0) if batches else [], add_one, print, most_tokens=3)
