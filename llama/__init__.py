"""A Llama decoder on our Triton kernels. docs/architecture.md gives the order in which to read it."""

from streamscope.llama.context import Context
from streamscope.llama.loading.loader import load, load_tokenizer
from streamscope.llama.sampling import Sampler

__all__ = ["Context", "Sampler", "load", "load_tokenizer"]
