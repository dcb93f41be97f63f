"""Three copies to the host, each behind the same kernel. Only one lets the host go on."""

from time import perf_counter

import torch

x = torch.randn(2048, 2048, device="cuda")
pinned, pageable = torch.empty(4, pin_memory=True), torch.empty(4)

for name, buffer, non_blocking in [
    ("pinned, blocking", pinned, False),
    ("pageable, non_blocking", pageable, True),
    ("pinned, non_blocking", pinned, True),
]:
    result = (x @ x)[0, :4]
    start = perf_counter()
    buffer.copy_(result, non_blocking=non_blocking)
    print(f"{name}: the call took {1000 * (perf_counter() - start):.2f} ms")
    torch.cuda.synchronize()
