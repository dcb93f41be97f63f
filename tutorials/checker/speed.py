"""Times a learner's kernel beside ours, at a real model's size."""

import re
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from streamscope.runtime.device import Device
from streamscope.runtime.operations import Graph, Operation
from streamscope.tutorials.checker.answers import Answer
from streamscope.tutorials.checker.trial import Trial, model_dtype
from streamscope.tutorials.checker.verdict import WrongAnswerError

_ROUNDS = 7
_ROUND_S = 0.02
_MOST_LAUNCHES = 500


def compare_speed(answer: Answer, device: Device, say: Callable[[str], None] | None) -> None:
    """With nobody to tell, it only makes sure that the kernel runs at that size."""
    trial = Trial(answer, device, answer.exercise.timed_sizes, model_dtype(device))
    ours, arguments = trial.prepare()
    assert ours
    theirs = answer.launch(ours, arguments)
    if re.search(r"^[^#\n]*\b(device_)?print\(", theirs.source, re.MULTILINE):
        if say:
            say("not timed, since it prints")
        return
    if fault := trial.run(theirs):  # it is about to run with no checks
        raise WrongAnswerError(f"{fault}\nThat was with {trial}.")
    if not say:
        return
    launches = {"yours": replace(theirs, checked=False), "ours": ours}
    timers = {name: _timer(device, trial.bind(launch)) for name, launch in launches.items()}
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS)]  # in turns
    say(f"speed on {device.describe()}, for {trial}")
    for name in timers:
        best = min(times[name] for times in rounds)
        rates = f"{ours.bytes / best / 1e9:8.1f} GB/s{ours.flops / best / 1e9:9.1f} GFLOP/s"
        say(f"  {name:<7}{best * 1e6:10.1f} µs{rates}")


def _timer(device: Device, kernel: Operation) -> Callable[[], float]:
    """Gives the seconds for one launch, from a graph of many, so that the host's share does not count."""
    stream = device.stream()
    device.warm_up([kernel])

    def seconds(graph: Graph) -> float:
        start = perf_counter()
        stream.replay(graph)
        stream.synchronize()
        return (perf_counter() - start) / len(graph.kernels)

    count = max(1, min(_MOST_LAUNCHES, int(_ROUND_S / seconds(device.capture([kernel])))))
    many = device.capture([kernel] * count)
    return lambda: seconds(many)
