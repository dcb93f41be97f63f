"""Short `torch.cuda` scripts for `streamscope run`. Each also runs unchanged on a GPU."""
