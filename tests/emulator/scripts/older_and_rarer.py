import copy

import numpy as np
import torch
from checks import waits
from torch import cuda, nn

# The types from before `device=`
for made in (
    cuda.FloatTensor([1, 2]),
    cuda.FloatTensor(np.array([1.0, 2.0])),
    cuda.FloatTensor(2).fill_(1.5),
):
    assert (made.device.type, made.dtype, made.sum().item()) == ("cuda", torch.float, 3)
assert cuda.LongTensor(2, 3).shape == (2, 3) == cuda.HalfTensor(torch.Size([2, 3])).shape
assert cuda.ByteTensor().shape == (0,) and cuda.ByteTensor.dtype == torch.uint8
for kind in (cuda.DoubleTensor, "torch.cuda.DoubleTensor"):
    assert torch.ones(2).type(kind).type() == "torch.cuda.DoubleTensor"
    assert nn.Linear(1, 1).type(kind).weight.is_cuda
assert made.type(torch.FloatTensor).is_cpu and made.type(made.type()) is made
torch.set_default_tensor_type(cuda.DoubleTensor)
assert torch.ones(1).type() == "torch.cuda.DoubleTensor"
torch.set_default_tensor_type(torch.FloatTensor)
assert torch.ones(1).type() == "torch.FloatTensor"

# DataParallel moves a batch of the host itself
plain, batch = nn.Linear(4, 2), torch.randn(3, 4, requires_grad=True)
parallel = nn.DataParallel(copy.deepcopy(plain))
assert list(parallel.state_dict()) == ["module.weight", "module.bias"]
for given in (batch, batch.cuda()):
    torch.testing.assert_close(parallel(given).cpu(), plain(batch))
    (gradient,) = torch.autograd.grad(parallel(given).sum(), batch)
    torch.testing.assert_close(gradient[0], plain.weight.sum(0))
assert not waits(lambda: parallel(batch))

# A graphed module gives new results and gradients for new inputs
eager = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda()
graphed = cuda.make_graphed_callables(copy.deepcopy(eager), (torch.zeros(3, 4, device="cuda"),))
for _ in range(2):
    x = torch.randn(3, 4, device="cuda")
    for each in (eager, graphed):
        each.zero_grad()
        each(x).square().sum().backward()
    torch.testing.assert_close(graphed[0].weight.grad, eager[0].weight.grad)

# Memory
cuda.reset_peak_memory_stats()
cuda.reset_accumulated_memory_stats()
before = cuda.memory_allocated()
large, small = torch.empty(1 << 20, device="cuda"), torch.empty(3, device="cuda")
del large
stats = cuda.memory_stats()
assert cuda.memory_allocated() - before == 512 and cuda.max_memory_allocated() - before == (4 << 20) + 512
assert stats["requested_bytes.small_pool.allocated"] == 12 and stats["allocation.all.allocated"] == 2
assert stats["allocated_bytes.large_pool.freed"] == 4 << 20
assert torch.accelerator.max_memory_allocated() == cuda.max_memory_allocated() <= cuda.max_memory_reserved()
assert "Allocated memory" in cuda.memory_summary()

# For Nsight Systems
assert cuda.cudart().cudaProfilerStart() == cuda.cudart().cudaError.success
first, second = cuda.nvtx.range_start("first"), cuda.nvtx.range_start("second")
cuda.nvtx.range_end(first)
cuda.nvtx.range_end(second)
with cuda.profiler.profile():
    small.zero_()

# A move to `meta` takes only the shapes, so it is no use of the values
assert not waits(lambda: copy.deepcopy(eager).to("meta"))
