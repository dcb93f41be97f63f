"""A training loop gives the CPU's losses, also from a side stream, from a graph, and with a DataLoader."""

import copy
from concurrent.futures import ThreadPoolExecutor

import torch
from checks import waits
from torch import cuda, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.tensor([2.0], device=gradient.device)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.image = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16), nn.ReLU())
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, ids):
        x = self.image(Twice.apply(self.embedding(ids)).transpose(1, 2)).transpose(1, 2)
        return self.head(checkpoint(self.attention, x, use_reentrant=False)[:, -1])


original, data = Model(), TensorDataset(torch.randint(20, (48, 5)), torch.randint(20, (48,)))


def losses(device, make_optimizer, stream=None, **loading):
    model, result = copy.deepcopy(original).to(device), []
    optimizer = make_optimizer(model.parameters())
    for ids, labels in DataLoader(data, batch_size=8, **loading):
        assert ids.is_pinned() == ("pin_memory" in loading)
        ids, labels = ids.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        optimizer.zero_grad()
        if stream:
            stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream):
            loss = nn.functional.cross_entropy(model(ids), labels)
        loss.backward()  # on the forward pass's stream, for which the current one then waits
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        result.append(loss.item())
    assert all(each.grad.device.type == device for each in model.parameters())
    return torch.tensor(result)


for make in (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), lambda p: torch.optim.AdamW(p, 1e-3, eps=1e-4)):
    expected = losses("cpu", make)
    for options in ({}, {"stream": cuda.Stream()}, {"pin_memory": True, "num_workers": 1}):
        torch.testing.assert_close(losses("cuda", make, **options), expected, rtol=1e-4, atol=0)

leaf = torch.ones(2, requires_grad=True)
(leaf.cuda() * 3).cpu().sum().backward()
assert not leaf.grad.is_cuda and leaf.grad.tolist() == [3, 3]

# A whole step as a graph.
models, inputs = [nn.Linear(4, 1).cuda()], torch.ones(8, 4).cuda()
models.append(copy.deepcopy(models[0]))
optimizers = [torch.optim.Adam(each.parameters(), 0.1, capturable=True) for each in models]


def step(i):
    optimizers[i].zero_grad(set_to_none=True)
    models[i](inputs).square().mean().backward()
    optimizers[i].step()


warm_up, graph = cuda.Stream(), cuda.CUDAGraph()
warm_up.wait_stream(cuda.current_stream())
with cuda.stream(warm_up):
    step(0)
cuda.current_stream().wait_stream(warm_up)
with cuda.graph(graph):
    step(0)
step(1)
for _ in range(3):
    graph.replay()
    step(1)
torch.testing.assert_close(models[0].weight, models[1].weight)

# Clipping and a fused optimizer keep their numbers on the device.
layer = nn.Linear(4, 4)
for each in (layers := [layer, copy.deepcopy(layer).cuda()]):
    rate = torch.tensor(0.1, device=each.weight.device)
    optimizer = torch.optim.Adam(each.parameters(), rate, fused=True)
    each(torch.ones(4, device=each.weight.device)).sum().backward()
    assert not waits(lambda each=each: nn.utils.clip_grad_norm_(each.parameters(), 1.0))
    optimizer.step()
torch.testing.assert_close(layers[1].weight.cpu(), layer.weight)

lstm, sequence = nn.LSTM(3, 4, num_layers=2), torch.randn(5, 2, 3)
for each in (lstms := [lstm, copy.deepcopy(lstm).cuda()]):
    each(sequence.to(each.weight_hh_l0.device))[0].sum().backward()
torch.testing.assert_close(lstms[1].weight_hh_l0.grad.cpu(), lstm.weight_hh_l0.grad)

# A checkpoint drops the same elements when it runs again.
for is_reentrant in (False, True):
    x = torch.ones(100, device="cuda", requires_grad=True)
    y = checkpoint(nn.functional.dropout, x, use_reentrant=is_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)

# In evaluation a batch norm only reads its statistics. And autograd looks after its own gradients' memory.
norm, x, sides = nn.BatchNorm1d(4).cuda().eval(), torch.ones(2, 4).cuda(), [cuda.Stream(), cuda.Stream()]
results = []
for side in sides:
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        results.append(norm(x).square())
for side in sides:
    cuda.current_stream().wait_stream(side)
(results[0] * results[1]).sum().backward()
cuda.synchronize()

# Custom functions and hooks run on the stream of the forward operation, even if another thread made that.
seen, main = [], cuda.current_stream()


class Noting(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: seen.append(cuda.current_stream()) or gradient)


def branch(side, x):
    side.wait_stream(main)
    with side:
        (y := Noting.apply(x).sin()).register_hook(lambda _: seen.append(cuda.current_stream()))
    main.wait_stream(side)
    return y


leaf = torch.ones(2, device="cuda", requires_grad=True)
x, leaf.grad = leaf * 1, torch.zeros_like(leaf)
leaf.register_post_accumulate_grad_hook(lambda _: seen.append(cuda.current_stream()))
with ThreadPoolExecutor() as pool:
    (branch(sides[0], x) + pool.submit(branch, sides[1], x).result()).sum().backward()
assert (seen.count(sides[0]), seen.count(sides[1]), seen[4:]) == (2, 2, [main])
torch.testing.assert_close(leaf.grad.cpu(), 2 * torch.full((2,), 2.0).cos())
