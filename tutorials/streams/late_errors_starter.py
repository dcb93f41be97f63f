"""Puzzle: find the late error.

One line faults on the device. Fix it, and leave no wait in the function.

`streamscope check` on this file grades it, and `streamscope run` shows what it does. It may have any name.
"""

import torch

PADDING = -100  # a label that does not count


def mean_loss(
    tokens: torch.Tensor,  # [n], each a row of `table`
    labels: torch.Tensor,  # [n], each a row of `table` or PADDING
    table: torch.Tensor,  # [vocabulary, width]
    places: torch.Tensor,  # [n, width]: one row for each position
) -> torch.Tensor:
    """The cross-entropy of the labels that count, as one number on the device."""
    positions = torch.arange(len(tokens), device="cuda")
    x = table[tokens] + places[positions]
    log_probabilities = (x @ table.T).log_softmax(dim=1)
    picked = log_probabilities.gather(1, labels[:, None])[:, 0]
    counts = labels != PADDING
    return -(picked * counts).sum() / counts.sum()


if __name__ == "__main__":
    tokens = torch.tensor([5, 2, 7, 0], device="cuda")
    labels = torch.tensor([2, 7, 1, PADDING], device="cuda")
    loss = mean_loss(tokens, labels, torch.randn(8, 16, device="cuda"), torch.randn(4, 16, device="cuda"))
    print(loss.item())
