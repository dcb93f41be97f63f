"""Project: this training loop is slow on a GPU, for five different reasons. Make it fast.

`streamscope run` on this file shows what it does, and `streamscope check` grades `train_quickly`.
The file may have any name.
"""

import torch
from torch.nn import functional

RATE, IGNORED = 0.5, -100  # the learning rate, and the label of an example that does not count
Batch = tuple[torch.Tensor, torch.Tensor]


def train_quickly(
    experts: torch.Tensor,  # [16, 256, 64], on the device. It is trained, as is `head`
    head: torch.Tensor,  # [64, 10], on the device
    table: torch.Tensor,  # [65536, 256], on the host: a row of features for each id. It never changes
    batches: list[Batch],  # on the host: ids, and their labels
) -> list[float]:  # each step's loss
    optimizer, losses = torch.optim.SGD([experts, head], RATE), []
    for ids, labels in batches:
        ids, labels = ids.cuda(), labels.cuda()
        features = table.cuda()[ids]
        hidden = torch.zeros(len(ids), 64, device="cuda")
        for expert in experts:
            hidden = hidden + (features @ expert).relu() / len(experts)
        counts = labels != IGNORED
        loss = functional.cross_entropy((hidden @ head)[counts], labels[counts])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def make_problem(n_steps: int, seed: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, list[Batch]]:
    torch.manual_seed(seed % 2**32)
    experts, head, table = (
        torch.randn(16, 256, 64) / 16,
        torch.randn(64, 10) / 8,
        torch.rand(65536, 256) - 0.5,
    )
    batches = []
    for _ in range(n_steps):
        labels = torch.randint(10, (128,)).where(torch.rand(128) < 0.8, IGNORED)
        batches.append((torch.randint(len(table), (128,)), labels))
    return experts, head, table, batches


if __name__ == "__main__":
    experts, head, table, batches = make_problem(n_steps=12, seed=0)
    print(train_quickly(experts.cuda().requires_grad_(), head.cuda().requires_grad_(), table, batches))
