"""Puzzle: use a recording to free a training loop of its waits.

It must train exactly as it does now, and never make the host wait.

`streamscope check` on this file grades it, and `streamscope run` shows what it does. It may have any name.
"""

import torch
from torch.nn import functional


def train_epoch(
    model: torch.nn.Module,  # on the device. It gives ten scores for each row
    optimizer: torch.optim.Optimizer,
    batches: list[tuple[torch.Tensor, torch.Tensor]],  # inputs, and labels from 0 to 9, in pinned memory
) -> torch.Tensor:
    """Train on each batch, and give the mean loss as one number on the device."""
    losses = []
    for inputs, labels in batches:  # TODO
        scores = model(inputs.cuda())
        targets = functional.one_hot(labels.cuda(non_blocking=True), 10).float()
        loss = functional.mse_loss(scores, targets)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.stack([each.grad.norm() for each in model.parameters() if each.grad is not None]).norm()
        if norm > 1:
            for each in model.parameters():
                if each.grad is not None:
                    each.grad /= norm
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses, device="cuda").mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.Linear(2048, 10)).cuda()
    data = [(torch.randn(512, 1024).pin_memory(), torch.randint(10, (512,)).pin_memory()) for _ in range(6)]
    print(train_epoch(model, torch.optim.SGD(model.parameters(), lr=0.01), data).item())
