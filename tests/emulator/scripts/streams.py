"""A launch returns, streams are independent until they are told to wait, and events time the work."""

import threading

import torch
from checks import keep_busy, raises
from torch import cuda

default, side = cuda.default_stream(), cuda.Stream()
assert (
    cuda.current_stream() == default != side
    and side != cuda.Stream()
    and side.device == torch.device("cuda:0")
)
with cuda.stream(side):
    with cuda.stream(None):
        assert cuda.current_stream() == side
    seen = []
    thread = threading.Thread(
        target=lambda: seen.extend([cuda.current_stream(), torch.ones(1, device="cuda").is_cuda])
    )
    thread.start(), thread.join()
    assert seen == [default, True]
assert cuda.current_stream() == default

with torch.Stream() as any_stream:
    assert isinstance(any_stream, torch.Stream) and cuda.current_stream().stream_id == any_stream.stream_id
    (any_event := torch.Event()).record()
    any_event.synchronize()

x, host = torch.zeros(4, device="cuda"), torch.zeros(4, pin_memory=True)
start, end, untimed = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True), cuda.Event()
assert untimed.query() and untimed.synchronize() is None
with raises(ValueError, "enable_timing=True"):
    start.elapsed_time(untimed)
with raises(ValueError, "must be recorded"):
    start.elapsed_time(end)
with cuda.stream(side):  # a first use may wait, to load a kernel or to get memory
    (torch.ones(4, device="cuda") + 1).add_(1).tolist(), cuda._sleep(1)
cuda.synchronize()

start.record()
keep_busy()
x.add_(1)
end.record()
assert not end.query() and not default.query()
with raises(RuntimeError, "must be completed"):
    start.elapsed_time(end)
with cuda.stream(side):
    assert (torch.ones(4, device="cuda") + 1).tolist() == [2] * 4  # this waits for its own stream alone
    assert not end.query()
    side.wait_event(end)
    host.copy_(x, non_blocking=True)
    copied = side.record_event()
assert not copied.query()
keep_busy()
copied.synchronize()
assert host.tolist() == [1] * 4 and end.query() and not default.query()
assert 500 < start.elapsed_time(end) < 60_000
assert x.sum().item() == 4 and default.query()

torch.manual_seed(3)
first, state = torch.randn(8, device="cuda"), cuda.get_rng_state()
second, on_host = torch.nn.functional.dropout(torch.ones(64, device="cuda")), torch.randn(8)
torch.manual_seed(3)
assert on_host.equal(torch.randn(8)) and cuda.initial_seed() == 3  # neither side changes the other's numbers
assert first.equal(torch.randn(8, device="cuda")) and not first.equal(torch.randn(8, device="cuda"))
cuda.set_rng_state(state)
assert second.equal(torch.nn.functional.dropout(torch.ones(64, device="cuda")))
own = torch.Generator("cuda")
assert (
    own.device.type == "cuda"
    and isinstance(own, torch.Generator)
    and isinstance(torch.default_generator, torch.Generator)
)
assert torch.equal(*(torch.rand(4, device="cuda", generator=own.manual_seed(1)) for _ in range(2)))
with raises(RuntimeError, "Expected a 'cuda' device type for generator but found 'cpu'"):
    torch.rand(1, device="cuda", generator=torch.Generator())
