"""What the events that time a kernel cost. A recording has the figures, so that a report can allow for it."""

from statistics import median_low
from time import monotonic_ns

import torch

from streamscope.runtime.cuda.clock import timing_event
from streamscope.runtime.cuda.current import on_stream
from streamscope.tracing.records import EventCost

_N_EVENTS, _N_ROUNDS = 32, 3
_HOLD_CYCLES = 2_000_000  # about a millisecond


def measure_event_cost(idle_stream: torch.cuda.Stream) -> EventCost:
    events, on_host, on_device = [timing_event() for _ in range(_N_EVENTS)], [], []
    with on_stream(idle_stream):
        for _ in range(_N_ROUNDS):
            torch.cuda._sleep(_HOLD_CYCLES)  # so that the GPU finds all the events queued, back to back
            begin = monotonic_ns()
            for event in events:
                event.record(idle_stream)
            on_host.append((monotonic_ns() - begin) // _N_EVENTS)
            events[-1].synchronize()
            on_device.append(round(events[0].elapsed_time(events[-1]) * 1e6 / (_N_EVENTS - 1)))
    return EventCost(median_low(on_host), min(on_device))
