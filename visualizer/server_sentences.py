"""The sentence for a server: what happened to a request in this step, or else what the loop is doing."""

from streamscope.analysis.moment import Moment
from streamscope.analysis.steps import Step, step
from streamscope.common.units import counted, duration
from streamscope.tracing.requests import ENDINGS, RequestLog, letter_of
from streamscope.visualizer.scene import Scene


def of_a_server(scene: Scene, moment: Moment) -> str:
    if moment.step.is_partial:
        if scene.address and scene.playback.has_caught_up:
            return f"No requests. Press d for demo traffic, or enter to ask. Clients can use {scene.address}"
        return "There are no requests. Full blocks stay in the cache, in case a later prompt begins alike."
    return _news(moment.step) or _of_the_queue(moment) or _of_the_loop(moment.step)


def _news(now: Step) -> str:
    """The most surprising thing that has happened between the last batch and this one."""
    recording = now.recording
    passes = recording.passes[max(0, (n := recording.passes.count_at(now.end - 1)) - 2) : n]
    since, until = [0, *(each.time for each in passes)][-2:] if now.batch else (now.begin, now.end)
    moves = [each for each in recording.moves.between(since, until) if each.sequence in recording.requests]

    def who(*states: str) -> list[RequestLog]:
        return [recording.requests[each.sequence] for each in moves if each.state in states]

    if preempted := who("preempted"):
        return (
            f"The blocks have run out, so the newest request, {preempted[0].letter}, is preempted. It gives "
            "up its blocks, and its keys will be computed again."
        )
    joining = who("prompt")
    if again := [each for each in joining if each.moves[0].time < now.begin]:
        return (
            f"There is room for {again[0].letter} again. Its prompt and its answer so far are computed anew."
        )
    if joining:
        log, n_others = max(joining, key=lambda each: each.n_cached), len(now.batch) - len(joining)
        names = log.letter if len(joining) == 1 else f"{len(joining)} requests"
        verb = ("join" if n_others else "begin") + ("s" if len(joining) == 1 else "")
        opening = f"{names} {verb} {'the' if n_others else 'a'} batch."
        if 2 * log.n_cached > log.arrived.n_tokens:
            return (
                f"{opening} {log.n_cached} of {log.letter}'s {log.arrived.n_tokens} prompt tokens are in the "
                "prefix cache, so it shares those blocks and computes only the rest."
            )
        together = f", together with one token each for {counted(n_others, 'other')}" if n_others else ""
        return f"{opening} {now.n_prompt_tokens} prompt tokens go through the model in one pass{together}."
    if now.n_prompt_tokens > 1 and (part := max(now.batch, key=lambda part: part.n_tokens, default=None)):
        return (
            f"A prompt that is over the step's budget comes in chunks: {part.n_tokens} more tokens of "
            f"{letter_of(part.sequence)}. So the others still get a token in every step."
        )
    if ended := who(*ENDINGS):
        is_static = now.switches.get("batching") == "static" and now.batch
        seat = (
            "Its place stays empty until the whole batch is done"
            if is_static
            else "Its place is free at once"
        )
        return f"{ended[0].letter} has ended. {seat}, and its blocks are given back."
    return ""


def _of_the_queue(moment: Moment) -> str:
    now, time = moment.step, moment.step.begin
    logs = moment.recording.requests.between(time, time)
    waiting = [
        log
        for log in logs
        if log.state_at(now.end - 1) in ("waiting", "preempted") and log.arrived.time <= time
    ]
    if not (waiting and now.batch):
        return ""
    if now.switches.get("batching") == "static":
        why = "Static batching lets nobody in until the whole batch is done"
    elif len(now.batch) == now.switches.get("max_requests"):
        why = f"The batch is full, with {len(now.batch)}"
    else:
        why = "There are not enough free blocks"
    return f"{why}, so {counted(len(waiting), 'request')} must wait. {_of_the_loop(now)}"


def _of_the_loop(now: Step) -> str:
    number, work = now.number + 1, now.work_on_device
    before = step(now.recording, max(now.recording.first_step, now.number - 1)).work_on_device
    if not work:
        return "There is nothing left to launch. The host waits for the last step's tokens."
    if now.switches.get("overlap"):
        return f"The host schedules and launches step {number} while the device still runs step {number - 1}."
    gap = f" for {duration(work[0] - before[1])}" if before and before[1] < work[0] < now.end else ""
    return (
        f"The host waited for step {number - 1} before it scheduled {number}, so the device stood idle{gap}."
    )
