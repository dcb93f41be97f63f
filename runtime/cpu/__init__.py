"""The `cpu` device: Triton kernels compiled to C, on the asynchronous queue in `stream.c`."""
