import copy

import torch
from checks import raises
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

torch.manual_seed(0)
torch.backends.cudnn.allow_tf32 = False


def results(layer, sequences, is_packed):
    x = sequences.to(layer.weight_ih_l0.device, copy=True).requires_grad_()
    given = pack_padded_sequence(x, [3, 5, 1, 2, 5], layer.batch_first, False) if is_packed else x
    output, states = layer(given)
    outputs = [output.data if is_packed else output, *tree_leaves(states)]
    sum(each.sin().sum() for each in outputs).backward()
    return [each.cpu() for each in (*outputs, x.grad, *(each.grad for each in layer.parameters()))]


for length in (5, 700):  # the shapes of small results are found in another way
    for layer in (
        nn.LSTM(6, 4, num_layers=2, bidirectional=True, batch_first=True),
        nn.LSTM(6, 4, num_layers=2, proj_size=2),
        nn.GRU(6, 4, num_layers=3, bias=False),
        nn.RNN(6, 4, nonlinearity="relu", batch_first=True),
    ):
        sequences = torch.randn(5, length, 6) if layer.batch_first else torch.randn(length, 5, 6)
        for is_packed in (False, True):
            expected = results(copy.deepcopy(layer), sequences, is_packed)
            got = results(copy.deepcopy(layer).cuda(), sequences, is_packed)
            torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)

# Dropout follows the device's seed, leaves the host's alone, and is the same in the backward pass.
layer = nn.GRU(2, 3, num_layers=2, dropout=0.5).cuda().double()
x = torch.randn(4, 1, 2, device="cuda", dtype=torch.double, requires_grad=True)
host_state = torch.get_rng_state()
assert not torch.equal(layer(x)[0], layer(x)[0]) and torch.equal(host_state, torch.get_rng_state())


def seeded(x):
    torch.cuda.manual_seed(1)
    return layer(x)[0].sum()


(slope,) = torch.autograd.grad(seeded(x), x)
torch.testing.assert_close((seeded(x + 1e-7) - seeded(x)) / 1e-7, slope.sum(), atol=1e-5, rtol=0)

layer, x = nn.LSTM(2, 3).cuda().eval(), x.detach().float()
with raises(RuntimeError, "only be called in training mode"):
    layer(x)[0].sum().backward()
with torch.backends.cudnn.flags(enabled=False):
    layer(x)[0].sum().backward()
with torch.autocast("cuda"):
    assert layer(x)[0].dtype == torch.half
