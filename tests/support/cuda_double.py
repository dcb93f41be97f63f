"""A strict stand-in for `torch.cuda`, so that the cuda device's own code runs without a GPU.

This is not a GPU, and no result from it says anything about hardware. It is as unhelpful as CUDA's
documented rules allow: no operation runs until something waits for it, and a wait runs only what it
must. With a seed, streams instead run ahead and fall behind at random, in orders that are all legal.
Triton really compiles each kernel for the chosen architecture; what then runs is the same kernel on
the bounds-checked `cpu` device.
"""

import random
import sys
import threading
import time
import warnings
import weakref
from collections import defaultdict, deque
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from support.cuda_memory import DeviceMemory
from support.triton_stub import stub_driver

state = None  # the active Cuda


POOL_SIZE = 32


class Stream:
    def __new__(cls, device=None, priority=0, **kwargs):
        """As in torch, each priority has a pool of streams, which are dealt out in turn."""
        gpu = state.index_of(device)
        pool = state.pools[gpu, priority]
        pool.append(pool.popleft() if len(pool) == POOL_SIZE else cls.create(gpu))
        return pool[-1]

    @classmethod
    def create(cls, gpu):
        self = object.__new__(cls)
        self.device = torch.device("cuda", gpu)
        self.queue = deque()
        self.capturing_into = None
        self.cuda_stream = len(state.streams)
        state.streams.append(self)
        return self

    def put(self, work):
        state.check()
        if self.capturing_into is not None:
            self.capturing_into.nodes.append(work)
        else:
            self.queue.append(work)
        state.schedule.advance()

    def can_step(self):
        return bool(self.queue) and not (isinstance(self.queue[0], _Wait) and self.queue[0].mark.time is None)

    def run_until(self, is_enough):
        with state.lock:
            while self.queue and not is_enough():
                self.queue.popleft()()
                state.check()

    def wait_event(self, event):
        if (mark := event.mark) is not None:  # waiting for an unrecorded event waits for nothing
            self.put(_Wait(mark))

    def query(self):
        state.forbid_during_capture("Stream.query")
        return not self.queue

    def synchronize(self):
        state.forbid_during_capture("Stream.synchronize")
        if state.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.run_until(lambda: False)


class _Mark:
    """One recording of an event."""

    def __init__(self, stream):
        self.stream = stream
        self.time = None

    def fire(self):
        self.time = state.clock()

    def force(self):
        self.stream.run_until(lambda: self.time is not None)


class _Wait:
    def __init__(self, mark):
        self.mark = mark

    def __call__(self):
        self.mark.force()


class _Schedule:
    """Decides what runs of its own accord, whenever the host enqueues. With no seed, nothing does."""

    _PACES = (0.0, 0.0, 0.3, 1.0, 1.0)  # the chance that a stream takes one more step
    _CHANGE_OF_PACE = 0.004

    def __init__(self, cuda, seed):
        self._cuda, self._paces = cuda, {}
        self._chance = None if seed is None else random.Random(seed)

    def advance(self):
        if not (chance := self._chance):
            return
        with self._cuda.lock:
            busy = [stream for stream in self._cuda.streams if stream.queue]
            for stream in chance.sample(busy, len(busy)):
                if stream not in self._paces or chance.random() < self._CHANGE_OF_PACE:
                    self._paces[stream] = chance.choice(self._PACES)
                while not self._cuda.fault and stream.can_step() and chance.random() < self._paces[stream]:
                    stream.queue.popleft()()

    def pageable_copy_blocks(self):
        """CUDA says that it may."""
        return not self._chance or self._chance.random() < 0.5


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.enable_timing, self.external = enable_timing, external
        self.mark = self.device = None
        self.is_captured = False
        state.frees(self)

    def record(self, stream=None):
        stream = stream or state.current_stream()
        self.device = self.device or stream.device
        if self.device != stream.device:
            raise RuntimeError("an event is recorded on another GPU than its own")
        self.is_captured = stream.capturing_into is not None and not self.external
        if stream.capturing_into is None:
            self.mark = _Mark(stream)
            stream.put(self.mark.fire)
        elif self.external:
            if state.graph_events == "refused":
                raise RuntimeError("CUDA error: operation not supported")
            stream.put(self._fire_in_graph)

    def _fire_in_graph(self):
        # Until a replay gets here the event still shows the replay before: the worst that CUDA might do.
        if state.graph_events == "lost" or (state.graph_events == "stale" and self.mark):
            return
        self.mark = _Mark(None)
        self.mark.fire()

    def query(self):
        state.forbid_during_capture("Event.query")
        state.contexts.add(state.current_device())  # torch does not make the event's own GPU current
        if self.is_captured:
            raise RuntimeError("an event recorded during capture cannot be queried")
        return self.mark is None or self.mark.time is not None

    def synchronize(self):
        if not self.query():
            self.mark.force()

    def elapsed_time(self, end_event):
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("both events must be created with enable_timing=True")
        if not all(event.query() and event.mark for event in (self, end_event)):
            raise RuntimeError("both events must be recorded and complete")
        if self.device != end_event.device:
            raise RuntimeError("two GPUs have two clocks")
        return torch.tensor((end_event.mark.time - self.mark.time) / 1e6, dtype=torch.float32).item()


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self.nodes = []
        self._stream = None
        self._is_complete = False
        state.n_graphs += 1
        state.frees(self)

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        self._stream = state.current_stream()
        if self._stream in state.default_streams:
            raise RuntimeError("a graph must be captured on a non-default stream")
        self._stream.capturing_into = self
        state.capture = (threading.get_ident(), capture_error_mode)

    def capture_end(self):
        if state.current_stream() is not self._stream:
            raise RuntimeError("a capture must end on the stream that it began on")
        self._stream.capturing_into = state.capture = None
        is_spoiled, state.capture_is_spoiled = state.capture_is_spoiled, False
        if is_spoiled:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        if not self.nodes:
            warnings.warn("The CUDA Graph is empty.", stacklevel=2)
        self._is_complete = True

    def replay(self):
        if not self._is_complete:
            raise RuntimeError("replay without a finished capture")
        state.replays += 1
        for node in self.nodes:
            state.current_stream(self._stream.device).put(node)


class Cuda:
    def __init__(self, capability, seed=None, n_gpus=1):
        self.capability, self.n_gpus = capability, n_gpus
        self.clock = time.monotonic_ns
        self.contexts = set()  # the GPUs on which the process has one
        self.schedule = _Schedule(self, seed)
        self.pools = defaultdict(deque)
        self.graph_events = "recorded"  # or how they fail: "refused", "lost" or "stale"
        self.sync_debug_mode = "default"
        self.largest_allocation = 8 << 30
        self.n_graphs = 0
        self.lock = threading.RLock()
        self.streams = []
        self.capture = None  # (thread, mode)
        self.capture_is_spoiled = False
        self.replays = 0
        self.fault = None
        self.nvtx_ranges = []
        self.compiled = {}  # what Triton has loaded, by its hash
        self._thread = threading.local()

    @property
    def default_stream(self):
        return self.streams[0]

    @property
    def default_streams(self):
        return self.streams[: self.n_gpus]

    def current_device(self):
        return getattr(self._thread, "gpu", 0)

    def index_of(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current_device() if index is None else index

    def current_stream(self, device=None):
        gpu = self.index_of(device)
        return vars(self._thread).get(f"stream on {gpu}", self.streams[gpu])

    @contextmanager
    def stream(self, stream):
        """It ends by setting the stream that was current, and that makes a context on that stream's GPU."""
        previous = self.current_stream(stream.device), self.current_stream()
        self._set_stream(stream)
        try:
            yield
        finally:
            for each in previous:
                self._set_stream(each)

    def _set_stream(self, stream):
        vars(self._thread).update({"gpu": stream.device.index, f"stream on {stream.device.index}": stream})
        self.contexts.add(stream.device.index)

    @contextmanager
    def device(self, device):
        previous, self._thread.gpu = self.current_device(), self.index_of(device)
        self.contexts.add(self._thread.gpu)
        try:
            yield
        finally:
            self._thread.gpu = previous

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.synchronize()

    def check(self):
        """After a fault, every call fails."""
        if self.fault:
            raise RuntimeError("CUDA error: an illegal memory access was encountered") from self.fault

    def frees(self, resource):
        """Freeing it is a call too. If that fails, torch warns, or for pinned memory aborts."""
        warning = f"CUDA warning: a {type(resource).__name__} was freed after a fault"
        weakref.finalize(resource, lambda: self.fault and print(warning, file=sys.stderr)).atexit = False

    @contextmanager
    def nvtx_range(self, msg, *args, **kwargs):
        self.nvtx_ranges.append(msg)
        yield

    def forbid_during_capture(self, what):
        self.check()
        capture = self.capture
        if capture and (capture[0] == threading.get_ident() or capture[1] == "global"):
            self.capture_is_spoiled = True
            raise RuntimeError(f"{what} is not permitted during capture")


def replacements(cuda):
    """Each name in `torch.cuda` that the double stands in for."""
    return {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": CUDAGraph,
        "stream": cuda.stream,
        "current_stream": cuda.current_stream,
        "synchronize": cuda.synchronize,
        "device": cuda.device,
        "is_available": lambda: True,
        "device_count": lambda: cuda.n_gpus,
        "get_device_name": lambda device=None: "test double, not hardware",
        "get_device_capability": lambda device=None: divmod(cuda.capability, 10),
        "mem_get_info": lambda device=None: (8 << 30, 8 << 30),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "set_sync_debug_mode": lambda debug_mode: setattr(cuda, "sync_debug_mode", debug_mode),
        "_sleep": lambda cycles: cuda.current_stream().put(lambda: None),
    }


@contextmanager
def cuda_double(capability=80, seed=None, n_gpus=1):
    global state
    state = cuda = Cuda(capability, seed, n_gpus)
    for gpu in range(n_gpus):
        Stream.create(gpu)  # its default stream
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **replacements(cuda)))
        stack.enter_context(mock.patch.object(torch.cuda.nvtx, "range", cuda.nvtx_range))
        stack.enter_context(stub_driver(cuda))
        stack.enter_context(DeviceMemory(cuda))
        try:
            yield cuda
        finally:
            for stream in cuda.streams:
                stream.queue.clear()
