"""Solution: make the copies asynchronous."""

from collections.abc import Callable

import torch


def round_trip(
    batch: torch.Tensor,  # in ordinary memory of the host
    model: Callable[[torch.Tensor], torch.Tensor],  # queues kernels. Its result has the batch's shape
    other_work: Callable[[], object],  # for the host to do meanwhile
) -> torch.Tensor:
    """The model's result, on the host."""
    result = torch.empty(batch.shape, pin_memory=True)
    on_device = batch.pin_memory().to("cuda", non_blocking=True)
    result.copy_(model(on_device), non_blocking=True)
    other_work()
    torch.cuda.current_stream().synchronize()
    return result


if __name__ == "__main__":
    result = round_trip(torch.ones(2048, 2048), lambda x: x @ x, lambda: print("other work"))
    print(result[0, 0].item(), "should be 2048")
