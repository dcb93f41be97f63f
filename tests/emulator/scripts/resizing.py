"""Views follow a storage that is resized, and one that is resized to nothing gives its memory back."""

import torch

for options in ({"device": "cuda"}, {"pin_memory": True}):
    x = torch.arange(4.0, **options)
    view = x[1:3]
    assert x.resize_(100)[:4].tolist() == [0, 1, 2, 3] and x.is_cuda != x.is_pinned()
    x[:4] = 7.0
    assert view.tolist() == [7, 7] and view.data_ptr() == x[1:].data_ptr()
    torch.add(torch.ones(200, device=x.device), 1, out=x.resize_(0))
    assert view.tolist() == [2, 2] and x.resize_as_(torch.empty(2, 150, device=x.device)).shape == (2, 150)
    assert x.T.resize_(150, 2).stride() == (1, 150) and repr(view).startswith("tensor([2., 2.]")

x = torch.zeros(2, device="cuda")
view = x[:1]
assert (
    torch.masked_select(
        torch.arange(5.0, device="cuda") + 1, torch.ones(5, device="cuda") > 0, out=x.resize_(0)
    )
    is x
)
assert (x.tolist(), view.tolist()) == ([1, 2, 3, 4, 5], [1])

# As FSDP does: the weight that autograd saved is freed, and is back before the backward pass.
weight, x = torch.full((1024,), 3.0, device="cuda"), torch.ones(1024, device="cuda", requires_grad=True)
y, stash = (x * weight).sum(), weight.cpu()
before, storage = torch.cuda.memory_allocated(), weight.untyped_storage()
storage.resize_(0)
assert (storage.size(), before - torch.cuda.memory_allocated(), weight.is_cuda) == (0, 4096, True)
storage.resize_(4096)
weight.data.copy_(stash * 2)
y.backward()
assert (y.item(), x.grad[0].item()) == (3072, 6)
