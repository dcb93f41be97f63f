"""Puzzle: fix an early read.

`more_work` must be queued before the host waits, so that the device stays busy. And the host must not
wait for it, since the answer does not need it.

`streamscope check` on this file grades it, and `streamscope run` shows what it does. It may have any name.
"""

from collections.abc import Callable

import torch


def read_answer(compute: Callable[[], torch.Tensor], more_work: Callable[[], object]) -> list[float]:
    """Both functions queue kernels. `compute` gives four numbers on the device, which are the answer."""
    answer = torch.zeros(4, pin_memory=True)
    answer.copy_(compute(), non_blocking=True)
    more_work()
    return answer.tolist()  # TODO: too early


if __name__ == "__main__":
    ones = torch.ones(2048, 2048, device="cuda")
    print(read_answer(lambda: (ones @ ones)[0, :4], lambda: ones @ ones), "should all be 2048")
