"""One stream uploads the next batch while another works on this one. Take out a wait, and run it again."""

import torch

weights = torch.eye(1024, device="cuda")
batches = [torch.full((1024, 1024), float(i), pin_memory=True) for i in range(4)]
uploads = torch.cuda.Stream()
compute = torch.cuda.current_stream()
sums = []

for batch in batches:
    with torch.cuda.stream(uploads):
        on_device = batch.to("cuda", non_blocking=True)
    compute.wait_stream(uploads)  # the product needs the upload
    on_device.record_stream(compute)  # and the memory must not be reused until the product has run
    sums.append((on_device @ weights).mean())

print(torch.stack(sums).tolist())
