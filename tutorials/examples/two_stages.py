"""A pipeline: while the second stream has one micro-batch, the first is free to take the next."""

import torch

first_half, second_half = (torch.eye(1024, device="cuda") for _ in range(2))
micro_batches = [torch.full((1024, 1024), float(i), device="cuda") for i in range(4)]
stage_1, stage_2 = torch.cuda.current_stream(), torch.cuda.Stream()
results = []

for x in micro_batches:
    hidden = x @ first_half
    stage_2.wait_event(stage_1.record_event())  # the stream will wait. The host does not
    hidden.record_stream(stage_2)  # keeps its memory until stage 2 has used it
    with torch.cuda.stream(stage_2):
        results.append((hidden @ second_half).mean())

stage_2.synchronize()
print([result.item() for result in results])
