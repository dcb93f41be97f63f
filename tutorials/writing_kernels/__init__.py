"""Lessons on writing Triton kernels."""
