"""Which calls wait, by torch's own debug mode."""

import torch
from checks import raises, waits

x = torch.arange(4.0, device="cuda")
indices, mask, host, pinned = x.long(), x > 1, torch.ones(4), torch.ones(4, pin_memory=True)
expected = {
    True: """
        x[0].item() | float(x[0]) | bool(x[0]) | x.tolist() | repr(x) | x.cpu() | host.cuda() | pinned.cuda()
        pinned.copy_(x) | x.nonzero() | x[mask] | x.masked_select(mask) | x.unique() | torch.equal(x, x)
        x[[0, 1]] | x[torch.tensor([0, 1])] | torch.tensor([1.0], device="cuda")
        x.__setitem__(0, torch.tensor(0.0)) | x.clone().__setitem__([1], 1)
        x.clone().__setitem__(indices, 1) | x.clone().index_put_([indices], torch.tensor(1.0))
        x.masked_fill(mask, x[0]) | x.repeat_interleave(indices) | torch.nn.functional.one_hot(indices)
        torch.cuda.current_stream().synchronize()
    """,
    False: """
        x + 1 | x[indices] | x[1:] | x.shape | x.sum() | x * torch.tensor(2.0) | torch.where(mask, x, 0.0)
        x.clone().__setitem__(mask, 1) | x.clone().__setitem__(slice(2), 3) | x.masked_fill(mask, 0)
        pinned.cuda(non_blocking=True) | host.cuda(non_blocking=True) | pinned.copy_(x, non_blocking=True)
        x.to("cpu", non_blocking=True) | x.repeat_interleave(indices, output_size=6)
        torch.nn.functional.one_hot(indices, 4) | torch.multinomial(x + 1, 1) | torch.cuda.synchronize()
    """,
}
for should_wait, calls in expected.items():
    for call in filter(str.strip, calls.replace("\n", "|").split("|")):
        assert waits(lambda call=call: eval(call.strip())) == should_wait, call
        torch.cuda.synchronize()

torch.cuda.set_sync_debug_mode("error")
with raises(RuntimeError, "called a synchronizing CUDA operation"):
    x.sum().item()
assert torch.cuda.get_sync_debug_mode() == 2
with raises(RuntimeError, "invalid value of debug_mode"):
    torch.cuda.set_sync_debug_mode("loud")
