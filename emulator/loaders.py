"""How often a DataLoader's workers can give a batch. That counts as the script's own time, in `__next__`.

The time that the script really waits there says little: the workers get ahead while this CPU computes, and
our modes slow them down. `analysis/prediction.py` takes off the time in which the script does other things.
"""

from time import perf_counter_ns
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import worker

from streamscope.emulator.gpu import gpu
from streamscope.emulator.import_hooks import before
from streamscope.tracing.own_time import own_time, timed

_plain_loop: Any = worker._worker_loop


class _BatchNumber(int):
    """It goes from the worker to the script with each batch."""

    cost: int


def install() -> None:
    def get_data(loader: Any) -> Any:
        number, batch = plain_get(loader)
        loader._period = getattr(number, "cost", 0) // loader._num_workers
        return number, batch

    def count_batch(loader: Any, *_: object) -> None:
        own_time.total += loader._period

    iterator: Any = dataloader._MultiProcessingDataLoaderIter
    plain_get, iterator._get_data = timed(iterator._get_data, is_own=False), get_data
    before(iterator, "_process_data", count_batch)
    vars(worker).update(_worker_loop=_worker_loop)


def _worker_loop(kind: Any, dataset: Any, requests: Any, results: Any, *args: Any) -> None:
    """Runs in the worker. One that was spawned has none of our code in it, so it reads the plain clock."""
    began, plain_get, plain_put = 0, requests.get, results.put

    def get(**options: Any) -> Any:
        nonlocal began
        request, began = plain_get(**options), perf_counter_ns()
        own_time.take()
        return request

    def put(result: Any) -> None:
        number, batch = result
        if isinstance(number, int):
            number = _BatchNumber(number)
            number.cost = own_time.take() if gpu.is_forked else perf_counter_ns() - began
        plain_put((number, batch))

    requests.get, results.put = get, put
    _plain_loop(kind, dataset, requests, results, *args)
