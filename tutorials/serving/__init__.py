"""Lessons on serving many requests."""

from streamscope.tutorials.script import require_torch_and_triton

require_torch_and_triton()
