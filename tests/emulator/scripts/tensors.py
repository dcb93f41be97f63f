"""Where a tensor is, and how it moves."""

import copy
import io

import torch
from checks import raises

cuda = torch.device("cuda", 0)
host = torch.arange(6.0).reshape(2, 3)
x = host.cuda()
assert (x.device, x.is_cuda, x.is_cpu, x.get_device(), x.type()) == (
    cuda,
    True,
    False,
    0,
    "torch.cuda.FloatTensor",
)
assert (host.device.type, host.is_cuda, host.is_pinned()) == ("cpu", False, False)
assert x.to("cuda") is x and x.cuda() is x and x.to(x) is x and host.cpu() is host
assert repr(x[0]) == "tensor([0., 1., 2.], device='cuda:0')" and f"{x.sum():.1f}" == "15.0"

on_device = [
    *(x.T, x[1:], x.half(), x.to(torch.int64), x.to(copy=True), x.new_zeros(2), x.new_tensor([1]), x * 2),
    *(
        host.to(0),
        host.to(cuda, torch.float64),
        host.to(x),
        host.type_as(x),
        torch.ones_like(host, device=cuda),
    ),
    *(torch.tensor([1, 2], device="cuda"), torch.as_tensor(host, device=cuda), torch.ones(2, device=0)),
    *(torch.arange(3, device=cuda), torch.randperm(3, device=cuda), torch.rand_like(x), torch.diag(x[0])),
    *(torch.nn.functional.one_hot(x.long(), 6), x[x > 2], x + torch.tensor(1.0), copy.deepcopy(x), *x.max(0)),
]
assert [each.device for each in on_device] == [cuda] * len(on_device)
on_host = [
    x.cpu(),
    x.to("cpu"),
    torch.zeros_like(x, device="cpu"),
    x.type_as(host),
    torch.as_tensor(x, device="cpu"),
]
assert not any(each.is_cuda or each.is_pinned() for each in on_host)
assert torch.tensor([x[0, 1] * 2, x[1, 2] * 2]).tolist() == [2, 10]
with torch.device("cuda"):
    assert torch.ones(1).is_cuda and torch.tensor(1).is_cuda and not torch.ones(1, device="cpu").is_cuda
with torch.inference_mode():
    assert (
        torch.nn.functional.linear(x.T.reshape(2, 3), x)
        .double()
        .cpu()
        .equal((host.T.reshape(2, 3) @ host.T).double())
    )

pinned = host.pin_memory()
assert (
    pinned.is_pinned()
    and pinned[0].is_pinned()
    and pinned.pin_memory() is pinned
    and not pinned.clone().is_pinned()
)
assert torch.empty(2, pin_memory=True).is_pinned() and torch.tensor([1], pin_memory=True).is_pinned()
assert x.to("cpu", non_blocking=True).is_pinned()

# What the script does to its own tensors afterwards changes nothing that is queued.
y, number, source = x.clone(), torch.tensor(2.0), torch.ones(2, 3)
doubled, uploaded = y * number, source.to("cuda", non_blocking=True)
y.t_(), number.fill_(0), source.fill_(7)
assert doubled.cpu().equal(host * 2) and uploaded.cpu().equal(torch.ones(2, 3))
out = torch.empty(0, device=cuda)
assert torch.add(x, 1, out=out).cpu().equal(host + 1) and out.resize_(8)[:6].tolist() == [1, 2, 3, 4, 5, 6]

torch.save({"x": x * 3}, file := io.BytesIO())
loaded, mapped = (torch.load(io.BytesIO(file.getvalue()), map_location=where)["x"] for where in (None, "cpu"))
assert loaded.is_cuda and loaded.cpu().equal(host * 3) and mapped.equal(host * 3)

for mix in (lambda: x + host, lambda: torch.cat([x, host]), lambda: x @ host.T, lambda: host.add_(x[0, 0])):
    with raises(RuntimeError, "Expected all tensors to be on the same device"):
        mix()
with raises(RuntimeError, "indices should be either on cpu or on the same device"):
    host[torch.tensor([0], device=cuda)]
with raises(TypeError, "can't convert cuda:0 device type tensor to numpy"):
    x.numpy()
with raises(RuntimeError, "only dense CPU tensors can be pinned"):
    x.pin_memory()
with raises(RuntimeError, "invalid device ordinal"):
    torch.ones(1, device=f"cuda:{torch.cuda.device_count()}")
with raises(torch.OutOfMemoryError, "CUDA out of memory"):
    torch.empty(10**14, device=cuda)
for size in (4, 400):  # an error of shape or type is raised by the call, and does no harm
    square = torch.ones(size, size, device=cuda)
    with raises(RuntimeError, "mat1 and mat2 shapes cannot be multiplied"):
        square @ square[1:]
    with raises(RuntimeError, "must match the size of tensor b"):
        square + square[1:]
    with raises(RuntimeError, "same dtype"):
        square @ square.double()
    assert (square.long() // square.long()).sum().item() == size * size

before = torch.cuda.memory_allocated()
block = torch.empty(1 << 18, device=cuda)
assert torch.cuda.memory_allocated() - before == 1 << 20 <= torch.cuda.max_memory_allocated()
del block
assert torch.cuda.memory_allocated() == before
assert torch.cuda.is_available() and torch.cuda.current_device() == 0 and torch.cuda.get_device_name()
assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1]
assert torch.accelerator.current_accelerator().type == "cuda"

x = torch.arange(4, device="cuda")
with raises(RuntimeError, "\"addmm_cuda\" not implemented for 'Long'"):
    x.view(2, 2) @ x.view(2, 2)
with raises(RuntimeError, "refer to a single memory location"):
    x[1:] = x[:-1]
x[:2] = x[2:]
assert x.add_(x).tolist() == [4, 6, 4, 6]
assert x.new([1, 2]).is_cuda and x.new(2, 3).is_cuda and x.new(2, 3).shape == (2, 3)
assert isinstance(x, torch.cuda.LongTensor) and not isinstance(x, torch.cuda.FloatTensor)
with torch.autocast("cpu"):
    assert (x.float()[None] @ x.float()[:, None]).dtype == torch.float32
assert torch.from_numpy(torch.ones(4).pin_memory().numpy()).is_pinned()
