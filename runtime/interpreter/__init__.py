"""The `interpreter` device: Triton's interpreter runs each program as Python, with NumPy."""
