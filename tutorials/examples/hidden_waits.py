"""None of the lines in the loop says "synchronize", and four of them wait. Which, and why?"""

import torch

scores = torch.randn(1024, 1024, device="cuda")

for _ in range(3):
    scores = torch.tanh(scores @ scores)
    best = scores.max().item()
    positive = scores[scores > 0]
    clipped = torch.where(scores > 0, scores, 0.0)
    if clipped.sum() > 0:
        scale = torch.tensor(0.5, device="cuda")
        scores = scores * scale
    print(f"best {best:.2f}, positive {len(positive)}")
