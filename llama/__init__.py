"""A Llama decoder on our Triton kernels. Read `forward.py`, then `context.py`, then `loops.py`."""

from streamscope.llama.context import Context
from streamscope.llama.model import load

__all__ = ["Context", "load"]
