"""The `cuda` device: Triton's own GPU code on an explicit `torch.cuda.Stream`."""
