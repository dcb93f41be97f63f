"""A capture runs nothing, and a replay runs no line of the script."""

import torch
from checks import raises
from torch import cuda

x, total, side = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda"), cuda.Stream()
graph, factor = cuda.CUDAGraph(), 2
with cuda.graph(graph):
    assert cuda.is_current_stream_capturing() and cuda.current_stream() != cuda.default_stream()
    y = x * factor
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        assert cuda.is_current_stream_capturing()
        total += y
    noise = torch.rand(4, device="cuda")
    cuda.current_stream().wait_stream(side)
assert total.tolist() == [0] * 4 and not cuda.is_current_stream_capturing()

factor, noises = 100, []
for value in (1, 10):
    x.fill_(value)
    graph.replay()
    noises.append(noise.tolist())
assert (y.tolist(), total.tolist()) == ([20] * 4, [22] * 4) and noises[0] != noises[1]

with raises(RuntimeError, "must be captured on a non-default stream"):
    cuda.CUDAGraph().capture_begin()
with raises(RuntimeError, "without a preceding successful capture|must have been called before"):
    cuda.CUDAGraph().replay()
with (
    raises(RuntimeError, "operation failed due to a previous error during capture"),
    cuda.graph(cuda.CUDAGraph()),
    raises(RuntimeError, "operation not permitted when stream is capturing"),
):
    x.sum().item()

# One graph's result stays in that graph's pool, even if its name is reused while another is captured.
first, second = cuda.CUDAGraph(), cuda.CUDAGraph()
with cuda.graph(first):
    large = torch.ones(1 << 18, device="cuda")
with cuda.graph(second):
    large = large * 2
    large = large + 1
first.replay(), second.replay(), second.replay()
assert large.eq(3).all()
