"""Lessons on writing Triton kernels, and the checker for their exercises."""
