"""Solution: write `decode` and the getter."""

from collections.abc import Callable

import torch


class TinyContext:
    def __init__(self, model: Callable[[int], torch.Tensor], n_logits: int) -> None:
        self.model = model  # queues a token's kernels on the current stream, and gives logits on the device
        self.logits = torch.zeros(n_logits, pin_memory=True)  # on the host
        self.stream = torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())  # the model's weights were made there

    def decode(self, token: int) -> None:
        """Queue the model and the copy of its logits, and return without waiting."""
        with torch.cuda.stream(self.stream):
            self.logits.copy_(self.model(token), non_blocking=True)

    def get_logits(self) -> torch.Tensor:
        """The last token's logits, on the host."""
        self.stream.synchronize()
        return self.logits.clone()  # the next decode overwrites the buffer


if __name__ == "__main__":
    weights = torch.randn(4096, 4096, device="cuda")
    ctx, token = TinyContext(lambda token: weights[token] @ weights, 4096), 1
    for _ in range(4):
        ctx.decode(token)
        token = int(ctx.get_logits().argmin())
        print(token)
