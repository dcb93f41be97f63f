"""All that CUDA allows between the host and the device gives what the CPU alone gives, gradients included."""

import torch
from checks import raises
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn


def assigned(x, number):
    losses = torch.zeros(3)
    for i in range(3):
        losses[i] = (x * i).square().sum()
    return losses


def packed(x, number):
    torch.manual_seed(0)
    layer = nn.LSTM(1, 2, batch_first=True).to(x.device)
    sequences = rnn.pack_padded_sequence(x[..., None], torch.tensor([2, 3]), True, enforce_sorted=False)
    assert sequences.data.device == x.device and not sequences.batch_sizes.is_cuda
    outputs, lengths = rnn.pad_packed_sequence(layer(sequences)[0], True)
    assert lengths.device.type == "cpu" and lengths.tolist() == [2, 3]
    return outputs


def ctc(x, side):
    scores = (x.T[:, None, :1] * torch.arange(4.0, device=x.device)).log_softmax(2)
    return nn.CTCLoss()(scores, *(torch.tensor(each, device=side) for each in ([[1, 2]], [3], [2])))


def changed(function, *tensors):
    function(*tensors)
    return tensors[0][0] if isinstance(tensors[0], list) else tensors[0]


CASES = [
    assigned,
    packed,
    lambda x, number: torch.zeros(2, 3).copy_(x.sin()),
    lambda x, number: torch.zeros(4, 2, 3, dtype=torch.double).copy_(x[:, 1:2].flip(0)).cumsum(0),
    lambda x, number: (x * 1).copy_(number.expand(3) * torch.arange(3)) * x,
    lambda x, number: changed(lambda y: y.__setitem__(0, number * torch.ones(3)), x * 2),
    lambda x, number: changed(lambda y: y.__setitem__((0, 1), number), x * 2),
    lambda x, number: changed(lambda y: y.__setitem__(x > 2, number), x * 2),
    lambda x, number: changed(lambda y: y.__setitem__([0, 2], x.max()), torch.ones(3) * number),
    lambda x, number: torch.zeros(2).fill_(x.sum()),
    lambda x, number: torch.zeros(2).masked_fill(torch.tensor([True, False]), x.sum()),
    lambda x, number: (x * 1).fill_(number),
    lambda x, number: x.masked_fill(x > 2, number),
    lambda x, number: x.index_fill(1, torch.tensor([1], device=x.device), number),
    lambda x, number: number * x + x / number - number.exp() ** x,
    lambda x, number: (number * x.sum()).cpu() * number + number,
    lambda x, number: torch.where(x > 2, number, x).maximum(number),
    lambda x, number: (x * 1).mul_(number).lerp(x, number),
    lambda x, number: x[:, torch.tensor([0, 2])][torch.tensor([True, False])],
    lambda x, number: x.flatten().tensor_split(torch.tensor([1, 4]))[1],
    lambda x, number: x.cpu().diagonal().topk(1)[0].to(x.device).expand_as(torch.ones(2)),
    lambda x, number: (x.select(0, 1).cpu()[1:] * number).sum(),
    lambda x, number: functional.dropout(x, 0.0).to("cpu", torch.double).to(x),
    lambda x, number: ctc(x, "cpu"),
    lambda x, number: ctc(x, x.device),
    lambda x, number: x * torch.empty_like(x).bernoulli_(torch.tensor([0.0, 1.0, 1.0])),
    lambda x, number: x * changed(torch._foreach_copy_, [torch.empty_like(x)], [torch.full((2, 3), 2.0)]),
    lambda x, number: x * torch._foreach_addcmul(*[[x.detach()]] * 3, torch.tensor([2.0]))[0],
    lambda x, number: x * changed(torch._foreach_add_, [torch.ones_like(x), torch.ones(2)], 1),
]
for i, case in enumerate(CASES):
    found = []
    for device in ("cpu", "cuda"):
        x, number = (
            torch.arange(1.0, 7, device=device).view(2, 3).requires_grad_(),
            torch.tensor(0.5, requires_grad=True),
        )
        (result := case(x, number)).square().sum().backward()
        for each in (x, number):
            assert each.grad is None or each.grad.device == each.device, i
        found.append(
            [each if each is None else each.detach().cpu() for each in (result, x.grad, number.grad)]
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5, msg=lambda text, i=i: f"case {i}: {text}")

x, number = torch.ones(2, device="cuda", requires_grad=True), torch.tensor(3.0, requires_grad=True)
(gradient,) = torch.autograd.grad((x * number).square().sum(), number, create_graph=True)
assert not gradient.is_cuda and torch.autograd.grad(gradient, x)[0].tolist() == [12, 12]

# A module can get to the device with no values.
lazy = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).cuda().double()
assert lazy(torch.ones(2, 4, device="cuda").double()).is_cuda and lazy[0].weight.is_cuda
assert lazy[1].running_var.is_cuda and not nn.LazyLinear(3).cuda().cpu()(torch.ones(2)).is_cuda
shell = nn.Linear(2, 2, device="meta")
assert shell.weight.new_ones(2, device="cuda").tolist() == [1, 1] and x.to("meta").is_meta
assert shell.bias.detach().copy_(x).is_meta and torch.zeros_like(shell.bias, device=0).tolist() == [0, 0]
with raises(NotImplementedError, "Cannot copy out of meta tensor"):
    x.detach().copy_(shell.bias)
shell.to_empty(device="cuda").reset_parameters()
assert shell(x).is_cuda and shell.weight.abs().max() < 1


class Tagged(torch.Tensor):
    pass


tagged = torch.ones(2).as_subclass(Tagged)
moved = [tagged.cuda(), tagged.to(x), tagged.cuda().half() + 1, tagged.cuda().cpu(), tagged.pin_memory()]
assert [(type(each), each.is_cuda) for each in moved] == [(Tagged, True)] * 3 + [(Tagged, False)] * 2
assert moved[-1].is_pinned() and type(nn.Parameter(torch.ones(1)).cuda()) is torch.Tensor


# A hook is the script's own code, though torch calls it in the middle of a function.
def pack(tensor):
    assert not torch.zeros_like(tensor, device="cpu").is_cuda and torch.tensor([1], device="cuda").is_cuda
    assert torch.tensor([1.0], pin_memory=True).is_pinned()
    return torch.empty_like(tensor, pin_memory=True, device="cpu").copy_(tensor, non_blocking=True)


for hooks in (
    torch.autograd.graph.saved_tensors_hooks(pack, lambda host: host.cuda(non_blocking=True)),
    torch.autograd.graph.save_on_cpu(pin_memory=True),
):
    with hooks:
        y = (x * x).sum()
    (handle := x.register_hook(lambda gradient: pack(gradient).cuda() + 1)), y.backward(), handle.remove()
    assert x.grad.tolist() == [3, 3]
    x.grad = None


@torch.library.custom_op("both_sides::add_one", mutates_args=(), device_types="cuda")
def add_one(values: torch.Tensor) -> torch.Tensor:
    return values + torch.tensor([1.0], device=values.device)


assert add_one(x.detach()).tolist() == [2, 2]

# torch's own code for these makes a tensor from data, or checks the data.
assert [each.item() for each in torch.unravel_index(torch.tensor(5, device="cuda"), (2, 3))] == [1, 2]
lengths = torch.tensor([2, 3], device="cuda")
assert torch.segment_reduce(torch.ones(5, device="cuda"), "sum", lengths=lengths).tolist() == [2, 3]
(filled := torch.zeros(2, device="cuda"))[torch.tensor([False, True])] = 3
assert filled.tolist() == [0, 3]
with torch.device("cuda"):
    assert torch.tensor([1]).is_cuda
