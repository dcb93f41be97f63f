"""Exercise: out = gate * sigmoid(gate) * up. Write the kernel, its grid and its launch.

Then run `streamscope check` on this file. It may have any name.
"""

import torch


def swiglu_from_scratch(
    out: torch.Tensor,  # [rows, width], which may have 16 bits
    gate_up: torch.Tensor,  # [rows, 2 * width], fp32: in each row a gate, and then an up
) -> None:
    """Launch one kernel."""
