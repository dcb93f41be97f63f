"""The sentence at the playhead of someone's own program, where there is no token to tell of."""

from streamscope.analysis.breakdown import main_call
from streamscope.analysis.moment import Moment
from streamscope.analysis.overall import is_slow_call
from streamscope.analysis.phases import Stretch
from streamscope.analysis.waits import Wait
from streamscope.common.units import counted, duration, size
from streamscope.tracing.track import NEVER

_STARVED_DEPTH = 3
_NOT_IN_FILE = "probably on work that is not in the file"


def explain_program(moment: Moment, stretch: Stretch) -> str:
    is_unexplained = bool(moment.recording.unexplained_in(moment.time, moment.time + 1))
    queued = counted(moment.depth, "operation")
    if race := next(
        (each for each in moment.recording.races if stretch.begin <= each.time <= moment.time), None
    ):
        what = "frees memory that may be in use at" if race.is_warning else "uses memory with no wait for"
        return f"{race.second} {what} {race.first}. It may work by luck, but nothing orders the two."
    if moment.wait:
        return _wait(Wait(moment.recording, moment.wait), moment.time, is_unexplained)
    if moment.recording.is_script and not moment.step.number and moment.step.is_partial:
        return "The script has not used the device yet."
    if slow := next(filter(is_slow_call, moment.calls), None):
        why = "CUDA is usually starting up, or loading code"
        if moment.recording.is_script:
            why = "A kernel's first launch compiles it, and a new shape is tried out first"
        time = duration(slow.end - slow.begin)
        return f"{slow.name} takes {time}, but it does not wait for the device. {why}."
    if is_unexplained:
        return f"Nothing runs in the file, with {queued} queued. The device is {_NOT_IN_FILE}."
    if stretch.phase == "enqueue" and moment.depth > _STARVED_DEPTH:
        return f"A launch only queues its kernel, so the host runs ahead of the device: {queued} queued."
    if stretch.phase == "enqueue":
        return (
            "The device finishes each kernel about as fast as the host launches it, so the queue stays short."
        )
    name, _ = main_call(moment.recording, stretch)
    doing = f"The host launches nothing for {duration(stretch.duration)}" + f", mostly in {name:.40}" * bool(
        name
    )
    if moment.depth:
        return f"{doing}. That is free for now: the device still has {queued} to run."
    return f"{doing}. The queue is empty, so the device is idle."


def _wait(wait: Wait, time: int, is_unexplained: bool) -> str:
    opening = f"{wait.span.name} blocks for {duration(wait.duration)}"
    if wait.span.end == NEVER:
        opening = f"{wait.span.name} is still blocked"
    if (copy := wait.copy) and copy.bytes and copy.end != NEVER:
        opening += f" to move {size(copy.bytes)} in {duration(copy.duration)}"
    n_left = wait.n_pending_at(time) - bool(copy)
    inferred = " (inferred)" if wait.span.is_inferred else ""
    if copy and copy.start <= time < copy.end:
        now = "The bytes are moving now"
    elif n_left > 0:
        now = f"{'It is behind' if copy else 'Still to finish:'} {counted(n_left, 'operation')}{inferred}"
    elif is_unexplained:
        now = f"The device is {_NOT_IN_FILE}"
    elif copy and time < copy.start:
        now = "The copy is next"
    else:
        now = (
            f"The work is done{inferred}"
            if wait.last or wait.unexplained
            else f"Nothing was queued{inferred}"
        )
    return f"{opening}: {wait.cause.reason}. {now}."
