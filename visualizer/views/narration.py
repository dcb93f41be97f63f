"""One plain sentence on what is happening at the playhead, and why."""

from streamscope.tracing.moment import BufferState, Moment, OpState
from streamscope.tracing.units import counted, duration, size
from streamscope.visualizer.ink import Line, Picture, bar
from streamscope.visualizer.playback import Playback
from streamscope.visualizer.wrapping import wrapped


def draw(playback: Playback, width: int, height: int) -> Picture:
    return Picture(wrapped(sentence(playback), width)[:height])


def sentence(playback: Playback) -> Line:
    recording, moment = playback.recording, playback.moment
    if recording.failure:
        return [("Stopped. ", "error"), (" ".join(recording.failure.message.split()), "plain")]
    if moment is None:
        status = recording.status
        if status.fraction is None:
            return [(f"{status.text}...", "plain")]
        return [
            (f"{status.text} ", "plain"),
            (bar(status.fraction, 24), "product"),
            (f" {status.fraction:.0%}", "dim"),
        ]
    if playback.is_at_end:
        return [
            ("Done. ", "good"),
            ("Press ← to watch a token again, or q to leave and get a summary.", "plain"),
        ]
    if moment.time < moment.step.decode.end:
        return _enqueueing(moment)
    return _waiting(moment) if moment.buffer is not BufferState.READY else _sampling(moment)


def _enqueueing(moment: Moment) -> Line:
    recording, done = moment.recording, moment.count(OpState.DONE)
    if recording.info and recording.info.device == "interpreter":
        text = f"This device has no queue: each launch does its work before it returns. {done} done so far."
        return [("Blocking. ", "enqueue"), (text, "plain")]
    sent = len(moment.ops) - moment.count(OpState.UNSENT)
    is_graph = recording.switches.get("launch") == "graph" and moment.step.number > 0
    how = "the kernels as one graph" if is_graph else "kernels"
    text = f"decode() puts {how} on the stream, then the copy, and waits for none: {sent} sent, {done} done."
    return [("1 Enqueue. ", "enqueue"), (text, "plain")]


def _waiting(moment: Moment) -> Line:
    copy = moment.step.copy
    if copy and moment.buffer is BufferState.IN_FLIGHT:
        text = f"The last kernel is done, so the copy runs: {size(copy.bytes)} in {duration(copy.duration)}."
        return [
            ("3 Copy. ", "copy"),
            (text + (" The host is still waiting." if moment.wait else ""), "plain"),
        ]
    returned = f"decode() returned {duration(moment.time - moment.step.decode.end)} ago."
    host = "The getter's synchronize() is only waiting" if moment.wait else "The stream works on alone"
    ahead = f"the copy is last, behind {counted(moment.ahead_of_copy, 'operation')}"
    return [
        ("2 Wait. ", "wait"),
        (f"{returned} {host}: {ahead if moment.ahead_of_copy else 'the copy is next'}.", "plain"),
    ]


def _sampling(moment: Moment) -> Line:
    times = moment.step.host_time(moment.time)
    waited = times.wait + times.copy
    share = waited / max(1, sum(times))
    text = "The logits are on the host, and the sampler can read them."
    if share > 0.5:
        text += (
            f" A profiler would bill {share:.0%} of this token to synchronize(), which did none of the work."
        )
    else:
        text += f" The host waited only {duration(waited)}: the device kept up with the launches."
    return [("4 Sample. ", "strong"), (text, "plain")]
