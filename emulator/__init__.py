"""`torch.cuda` without a GPU, for `streamscope run`. Optional reading: nothing else depends on it.

A device tensor is a plain CPU tensor whose storage has a mark (`memory.py`), so views, parameters and
autograd work as they are. Each of torch's operations comes to `operations.py`, which learns the shapes of its
results (`shapes.py`), allocates them (`launches.py`), and queues the real work (`gpu.py`). The stream's
thread (`worker.py`) then runs the plain CPU operation. What has no shape until it has run is what a GPU must
wait for too. Only a Triton kernel needs the compiled `cpu` device (`triton_launches.py`).

`races.py` checks the order of all this, with a clock for each stream and each thread (`threads.py`).
`tensors.py`, `functions.py`, `streams.py` and `api.py` are what a script calls, with one more file for each
feature, such as `autocast.py`. `install.py` puts them in place. Other code can follow a script through
`listener.py`.
"""
