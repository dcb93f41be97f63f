"""Solution: fix an early read."""

from collections.abc import Callable

import torch


def read_answer(compute: Callable[[], torch.Tensor], more_work: Callable[[], object]) -> list[float]:
    """Both functions queue kernels. `compute` gives four numbers on the device, which are the answer."""
    answer = torch.zeros(4, pin_memory=True)
    answer.copy_(compute(), non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()
    more_work()
    copied.synchronize()
    return answer.tolist()


if __name__ == "__main__":
    ones = torch.ones(2048, 2048, device="cuda")
    print(read_answer(lambda: (ones @ ones)[0, :4], lambda: ones @ ones), "should all be 2048")
