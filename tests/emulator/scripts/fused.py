"""Dropout, RMS norm and attention give the host's results, though the device has other kernels for them."""

import torch
from torch.nn import functional

attention = functional.scaled_dot_product_attention


def agrees(function, *shapes):
    on_host, results = [torch.randn(each) for each in shapes], []
    for device in "cpu", "cuda":
        tensors = [each.to(device).requires_grad_() for each in on_host]
        output = function(*tensors)
        results.append([each.cpu() for each in (output, *torch.autograd.grad(output.sin().sum(), tensors))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def seen(x):
    return torch.ones(8, 8, dtype=torch.bool, device=x.device).tril()


agrees(lambda x, w: functional.rms_norm(x, [8], w), (3, 8), (8,))
agrees(attention, (2, 4, 8, 8), (2, 4, 8, 8), (2, 4, 8, 8), (4, 8, 8))
agrees(lambda q, k, v: attention(q, k, v, seen(q), scale=0.3), (2, 4, 8, 8), (2, 4, 8, 8), (2, 4, 8, 16))
agrees(lambda *x: attention(*x, is_causal=True, enable_gqa=True), (2, 4, 8, 8), (2, 2, 8, 8), (2, 2, 8, 16))

# The host shares our kernel for the gradient of RMS norm, so that is checked against the formula.
x = torch.randn(3, 8, device="cuda", requires_grad=True)
ways = functional.rms_norm(x, [8], eps=1e-6), x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()
torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), x) for each in ways))

# With these values, the output is the weights. Backward must drop the same ones as forward.
q = torch.zeros(1, 1, 64, 64, device="cuda")
v = torch.eye(64, device="cuda")[None, None].requires_grad_()
weights = attention(q, q, v, dropout_p=0.5)
assert weights.unique().tolist() == [0, 2 / 64] and 0.4 < (weights == 0).float().mean() < 0.6
assert not weights.equal(attention(q, q, v, dropout_p=0.5))
torch.testing.assert_close(torch.autograd.grad(weights.sum(), v)[0][0, 0, :, 0], weights[0, 0].sum(0))

x = torch.ones(1000, device="cuda", requires_grad=True)
kept = functional.dropout(x, 0.75)
assert kept.unique().tolist() == [0, 4] and torch.autograd.grad(kept.sum(), x)[0].equal(kept)
