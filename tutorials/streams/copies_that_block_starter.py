"""Puzzle: make the copies asynchronous.

When `other_work` starts, both copies and the model must be queued, and the host must not have waited.

`streamscope check` on this file grades it, and `streamscope run` shows what it does. It may have any name.
"""

from collections.abc import Callable

import torch


def round_trip(
    batch: torch.Tensor,  # in ordinary memory of the host
    model: Callable[[torch.Tensor], torch.Tensor],  # queues kernels. Its result has the batch's shape
    other_work: Callable[[], object],  # for the host to do meanwhile
) -> torch.Tensor:
    """The model's result, on the host."""
    result = torch.empty(batch.shape)  # TODO: two calls below block, and then one wait is missing
    on_device = batch.to("cuda")
    result.copy_(model(on_device), non_blocking=True)
    other_work()
    return result


if __name__ == "__main__":
    result = round_trip(torch.ones(2048, 2048), lambda x: x @ x, lambda: print("other work"))
    print(result[0, 0].item(), "should be 2048")
