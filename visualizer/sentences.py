"""One plain sentence on what is happening at the playhead, and why. Each figure in it is from the records."""

from bisect import bisect_left

from streamscope.analysis.breakdown import UNEXPLAINED, main_call
from streamscope.analysis.moment import Moment
from streamscope.analysis.overall import is_slow_call
from streamscope.analysis.phases import Stretch
from streamscope.analysis.steps import Step, token_number
from streamscope.analysis.waits import Wait
from streamscope.common.units import counted, duration, size
from streamscope.tracing.records import Guessed
from streamscope.tracing.track import NEVER
from streamscope.visualizer.drawing.lines import Line
from streamscope.visualizer.playback import Story
from streamscope.visualizer.scene import HIDDEN, Scene
from streamscope.visualizer.server_sentences import of_a_server

_STARVED_DEPTH = 3
_LIVE_OFFERS = "enter to chat on, s to flip a switch"
_REPLAY_OFFERS = "home to play it again, o for another"


def sentence(scene: Scene, moment: Moment) -> Line:
    recording = scene.recording
    if moment.has_faulted and recording.fault:
        return [("Fault. ", "error bold"), (_fault(moment), "plain")]
    if scene.is_done and recording.failure:
        saving = "Press w to save the recording. " if scene.is_live else ""
        cause = " ".join(recording.failure.message.split())
        return [("The run ended. ", "error bold"), (f"{saving}The cause: ", "strong"), (cause, "plain")]
    if scene.is_done and recording.cut_because:
        return [("The recording is cut short: ", "error bold"), (f"{recording.cut_because}.", "plain")]
    if scene.is_done:
        offers = _LIVE_OFFERS if scene.is_live else _REPLAY_OFFERS
        advice = f"Press {offers}, or 3 for the profile."
        if not recording.tokens:
            advice = "Press 5 to see what each wait was for, 3 for the profile, or home to play it again."
        if recording.races:
            return [
                ("Done, but not safely. ", "error bold"),
                ("Press e to go to each race or warning.", "plain"),
            ]
        if recording.unchecked:
            return [("Done. ", "wait bold"), (scene.race_verdict, "plain")]
        return [("Done. ", "good bold"), (_discard(moment) + advice, "plain")]
    if scene.hides_verdicts and not (scene.address and moment.step.is_partial):
        return [(HIDDEN, "dim")]
    if recording.is_server:
        return [(of_a_server(scene, moment), "plain")]
    if recording.passes:
        return [(_of_a_pass(scene, moment), "plain")]
    return [(_of_any_program(moment, scene.playback.stretch), "plain")]


def _fault(moment: Moment) -> str:
    fault, op = moment.recording.fault, moment.faulty_op
    assert fault
    if moment.time < fault.time and op:
        return (
            f"{op.info.title} has failed and the stream is dead, but the host will only find out at its "
            "next wait."
        )
    span = moment.recording.span_at(fault.time)
    return f"{span.name if span else 'A later call'} only reports it: {fault.message}"


# What can be said of any program


def _of_any_program(moment: Moment, stretch: Stretch) -> str:
    recording, queued = moment.recording, counted(moment.depth, "operation")
    is_unexplained = bool(recording.unexplained_in(moment.time, moment.time + 1))
    if race := next((each for each in recording.races if stretch.begin <= each.time <= moment.time), None):
        what = "frees memory that may be in use at" if race.is_warning else "uses memory with no wait for"
        return f"{race.second} {what} {race.first}. It may work by luck, but nothing orders the two."
    if moment.wait:
        return _any_wait(Wait(recording, moment.wait), moment.time, is_unexplained)
    if slow := next(filter(is_slow_call, moment.calls), None):
        why = "CUDA is usually starting up, or loading code"
        if slow.source:
            why = "A kernel's first launch compiles it, and a new shape is tried out first"
        time = duration(slow.end - slow.begin)
        return f"{slow.name} takes {time}, but it does not wait for the device. {why}."
    if is_unexplained:
        return f"Nothing runs in the file, with {queued} queued. The device is {UNEXPLAINED}."
    if stretch.phase == "enqueue" and moment.depth > _STARVED_DEPTH:
        return f"A launch only queues its kernel, so the host runs ahead of the device: {queued} queued."
    if stretch.phase == "enqueue":
        queue = f"The queue is short: {queued}" if moment.depth else "The device has run all earlier ones"
        return f"A launch only queues its kernel, and the host goes on. {queue}."
    if not (moment.queues or recording.first_step):
        return "The program has not used the device yet."
    name, _ = main_call(recording, stretch)
    doing = f"The host launches nothing for {duration(stretch.duration)}"
    doing += f", mostly in {name:.40}" if name else ""
    if moment.depth:
        return f"{doing}. That is free for now: the device still has {queued} to run."
    return f"{doing}. The queue is empty, so the device is idle."


def _any_wait(wait: Wait, time: int, is_unexplained: bool) -> str:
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
        now = f"The device is {UNEXPLAINED}"
    elif copy and time < copy.start:
        now = "The copy is next"
    else:
        now = f"{'The work is done' if wait.last or wait.unexplained else 'Nothing was queued'}{inferred}"
    return f"{opening}: {wait.reason}. {now}."


# Of our own model we know more: which token a pass is for, and which copy brings its result


def _of_a_pass(scene: Scene, moment: Moment) -> str:
    if moment.calls and moment.calls[0].kind == "drain":
        return _drain(moment)
    if moment.step.guessed:
        return _of_guesses(moment, moment.step.guessed)
    phase, story = scene.playback.stretch.phase, scene.playback.story(moment.step.number)
    if phase == "other":  # between two calls, so tell of the one that is coming
        coming = next((each.phase for each in story.stretches if each.begin > moment.time), "sample")
        phase = "work" if coming in ("wait", "copy") else coming
    if phase == "sample":
        return _sample(moment, story)
    return {"enqueue": _enqueue, "work": _work, "wait": _wait, "copy": _copy}[phase](moment)


def _of_guesses(moment: Moment, guessed: Guessed) -> str:
    step, n = moment.step, len(guessed.texts)
    if moment.time < guessed.time:
        waits = [each for each in step.waits if each.kind == "wait" and each.begin < guessed.time]
        if not waits:
            return "The host finds the last tokens earlier in the text, and guesses what followed them there."
        if len(waits) < n:
            how = "Each takes its token on the device, so the host waits only once"
            return f"The draft's {n} passes are queued back to back. {how}."
        return (
            f"The draft guesses {counted(n, 'token')}. The host waits for each one, and then launches again."
        )
    if not step.tokens or moment.time < step.tokens[0].time:
        return f"One pass checks {counted(n, 'guess')}. It reads the weights only once, as for one token."
    return (
        f"The model agrees with {guessed.n_kept} of {counted(n, 'guess')}, and its own logits give the "
        f"next token. So this pass gives {counted(len(step.tokens), 'token')}."
    )


def _waits_after_every_launch(step: Step) -> bool:
    return sum(span.kind == "wait" and span.stack[0].kind == "enqueue" for span in step.spans) > 8


def _enqueue(moment: Moment) -> str:
    step, info = moment.step, moment.recording.info
    tracks = [(moment.recording.tracks[queue.stream], queue) for queue in moment.queues]
    n_sent = sum(queue.tail - bisect_left(track.enqueued, step.begin) for track, queue in tracks)
    progress = f"{n_sent:,} sent, {moment.depth:,} queued"
    if info and info.device == "interpreter":
        return f"This device has no queue, so each launch does its work before it returns: {n_sent:,} done."
    if any(span.kind == "queue full" for span in step.spans if span.begin <= moment.time):
        return "The queue is full, so each launch now blocks until the stream makes room."
    if _waits_after_every_launch(step):
        return (
            "The host waits after every launch, so the device has nothing to do during the next one: "
            f"{progress}."
        )
    if step.runs_ahead and not step.n_prompt_tokens and moment.depth > n_sent:
        return (
            f"decode() queues token {step.number + 2} while the device is still on token {step.number + 1}, "
            f"which it will pass to itself: {progress}."
        )
    if n_sent > 8 * _STARVED_DEPTH and moment.depth <= _STARVED_DEPTH:
        return (
            "The device finishes each kernel before the host has launched the next, so the queue stays "
            f"empty: {progress}."
        )
    if step.switches.get("copy", "async") != "async":
        return (
            "decode() puts the kernels on the stream without waiting, until it comes to the copy: "
            f"{progress}."
        )
    if step.switches.get("launch") == "graph" and step.n_prompt_tokens < 2:
        what = "all the kernels as one graph"
    else:
        what = "the prompt's kernels" if step.n_prompt_tokens else "each kernel"
    return f"decode() puts {what} on the stream, then the copy, and waits for none of them: {progress}."


def _work(moment: Moment) -> str:
    if moment.depth:
        return (
            "The host's other work is free for now: the stream still has "
            f"{counted(moment.depth, 'operation')} to run."
        )
    return "The queue is empty while the host is still busy, so from here on its work makes the token slower."


def _wait(moment: Moment) -> str:
    wait, n_ahead, info = moment.wait, moment.n_ahead_of_copy, moment.recording.info
    behind = f"behind {counted(n_ahead, 'operation')}" if n_ahead else "next"
    if moment.step.copy and moment.step.copy.end <= moment.time:
        return "The copy is done, and the host is returning from its wait."
    if wait and wait.kind == "pageable copy":
        modelled = " (modelled on this device)" if info and wait.name in info.modelled else ""
        return (
            f"A copy to pageable memory blocks{modelled}, so the wait has moved into decode(): the copy is "
            f"{behind}."
        )
    if wait and wait.kind == "blocking copy":
        return (
            f"This copy cannot be queued, so decode() itself waits for {counted(moment.depth, 'operation')} "
            "before it copies."
        )
    if wait and moment.calls[0].kind == "enqueue":
        if wait.kind == "queue full" or _waits_after_every_launch(moment.step):
            return _enqueue(moment)
        return "The host is too many batches ahead, so decode() waits until the oldest has run."
    tracks = moment.recording.tracks
    working = [
        tracks[each.stream].name for each in moment.queues if each.running and each.running.info.kernel
    ]
    if len(working) > 1:
        return (
            f"{' and '.join(working).capitalize()} work at once, on different micro-batches, because the "
            "host has queued them all."
        )
    if sum(queue.kind == "stage" for queue in moment.queues) > 1 and working:
        return (
            f"Only {working[0]} works now, since each stage needs the result of the one before. The host's "
            f"copy is {behind}."
        )
    if wait and moment.step.runs_ahead and moment.depth > n_ahead + 1:
        return (
            f"The host waits for this token's event alone, {behind}; {moment.depth - n_ahead - 1:,} more "
            "are queued after it, for the next token."
        )
    returned = max(
        (span.end for span in moment.step.spans if span.kind == "enqueue"), default=moment.time + 1
    )
    opening = f"decode() returned {duration(moment.time - returned)} ago. " if returned <= moment.time else ""
    host = f"The host is only waiting, in {wait.name}()" if wait else "The stream works on alone"
    return f"{opening}{host}: the copy is {'last, ' if n_ahead else ''}{behind}."


def _copy(moment: Moment) -> str:
    copies = (op for op in moment.step.running if op.info.kind == "download")
    copy = max((op for op in copies if op.start <= moment.time), key=lambda op: op.end)
    what = "only the token's id" if moment.step.samples_on_device else f"the {copy.info.name}"
    return (
        f"The last kernel is done, so the copy brings {what}: {size(copy.bytes)} in "
        f"{duration(copy.duration)}. The host is still waiting."
    )


def _sample(moment: Moment, story: Story) -> str:
    step, read = moment.step, moment.step.read
    if read and read.freshness != "fresh":
        whose = ""
        if read.position is not None:
            whose = f"token {token_number(moment.recording, read.position, read.time)}'s"
        got = {
            "empty": "zeros",
            "stale": f"{whose} logits",
            "torn": f"a mix, as {whose} logits are arriving",
        }[read.freshness]
        number = step.number + 1
        return f"The host does not wait, so for token {number} it reads what is in the buffer: {got}."
    if read and step.samples_on_device:
        if moment.depth:
            device = f"the device is already on the next, with {moment.depth:,} queued"
        else:
            device = "the device idles until the next decode()"
        return f"The device has chosen the token, so the host only reads it, and {device}."
    if not read:
        return _work(moment)
    what = step.copy.info.name if step.copy else "results"
    opening = f"The {what} are here, and the host {'samples' if story.totals['sample'] else 'goes on'}."
    share = (story.totals["wait"] + story.totals["copy"]) / max(1, story.totals.total())
    if round(share, 2) < 0.5:
        return f"{opening} It waited for only {share:.0%} of this token: it was the slower side."
    name = moment.recording.span_at(story.longest("wait" if story.totals["wait"] else "copy").begin)
    return (
        f"{opening} A profiler attributes {share:.0%} of this token to {name.name if name else 'the wait'}, "
        "which did none of the work."
    )


def _drain(moment: Moment) -> str:
    pause = f"Before a pause or the end, the queue is left to empty: {moment.depth:,} to go."
    return _discard(moment) + pause if _discard(moment) else f"This wait is not the loop's own. {pause}"


def _discard(moment: Moment) -> str:
    if moment.recording.discards.between(moment.step.begin, moment.step.end + 1):
        return f"The step that was queued ahead, for token {moment.step.number + 2}, is thrown away. "
    return ""
