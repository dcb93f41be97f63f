"""Solution: the slow training loop, made fast."""

import torch
from torch.nn import functional

from streamscope.tutorials.projects.slow_training_starter import IGNORED, RATE, Batch, make_problem


def train_quickly(
    experts: torch.Tensor,  # [16, 256, 64], on the device. It is trained, as is `head`
    head: torch.Tensor,  # [64, 10], on the device
    table: torch.Tensor,  # [65536, 256], on the host: a row of features for each id. It never changes
    batches: list[Batch],  # on the host: ids, and their labels
) -> list[float]:  # each step's loss
    optimizer, losses = torch.optim.SGD([experts, head], RATE), []
    table = table.cuda()
    for batch in batches:
        ids, labels = (each.pin_memory().cuda(non_blocking=True) for each in batch)
        hidden = (table[ids] @ experts).relu().mean(0)
        loss = functional.cross_entropy(hidden @ head, labels, ignore_index=IGNORED)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


if __name__ == "__main__":
    experts, head, table, batches = make_problem(n_steps=12, seed=0)
    print(train_quickly(experts.cuda().requires_grad_(), head.cuda().requires_grad_(), table, batches))
