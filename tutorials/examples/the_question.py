"""Why does synchronize look slow? A stream, a kernel, a pinned copy and the wait."""

from time import perf_counter

import torch

weights = torch.randn(2048, 2048, device="cuda")
logits = torch.zeros(2048, 2048, pin_memory=True)  # host memory that the device can write to
stream = torch.cuda.Stream()
stream.wait_stream(torch.cuda.current_stream())  # the weights are made on the default stream

for _ in range(3):
    start = perf_counter()
    with torch.cuda.stream(stream):
        result = weights @ weights  # only queues the kernel
        logits.copy_(result, non_blocking=True)  # only queues the copy, behind the kernel
    queued = perf_counter()
    stream.synchronize()  # does no work: it returns when the stream is empty
    done = perf_counter()
    print(f"queued in {1000 * (queued - start):.2f} ms, waited {1000 * (done - queued):.2f} ms")
