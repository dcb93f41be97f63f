"""What limits some steps: one word, and a sentence that gives the reason and what would help."""

from collections import Counter
from typing import Literal, NamedTuple

from streamscope.analysis import breakdown as causes
from streamscope.analysis.breakdown import by_kernel
from streamscope.analysis.callers import short_path
from streamscope.analysis.causes import Cause
from streamscope.analysis.gains import Gains, gains_of
from streamscope.analysis.intervals import WORTH_SAYING
from streamscope.analysis.overall import slow_calls, time_loading
from streamscope.analysis.simulation import GPU
from streamscope.analysis.steady import Steady
from streamscope.analysis.waits import Wait, by_place, latest_in_loop, total_time
from streamscope.common.units import counted, duration, size
from streamscope.tracing.records import LOADS_CODE, TIMED_AS_ONE

Limit = Literal["device", "host", "waits", "unclear"]

_NOUNS = {"device": "the device", "host": "the host", "waits": "waiting"}
BUSY_ENOUGH = 0.75
_WORTH_NAMING = 0.15  # of the time
_OVERLAP_WORTH_NAMING = 1.15
_UNEVEN = 1.5  # the mean step, over the median one
_MANY_WAITS = 9  # in a step


class Verdict(NamedTuple):
    limited_by: Limit
    sentence: str


def verdict(steady: Steady, subject: str = "this run") -> Verdict:
    if not steady.steps or not (judge := _Judge(steady, subject)).b.times:
        return Verdict("unclear", "No step was completed with work on the device, so nothing can be said.")
    (limited_by, sentence), b = judge.verdict(), judge.b
    if b.share(b.in_tracing) > WORTH_SAYING:
        sentence += f"; tracing itself takes about {b.share(b.in_tracing):.0%} of the time"
    if n_wrong := sum(b.reads.values()) - b.reads.get("fresh", 0):
        sentence += f"; without the wait, {n_wrong} of {counted(sum(b.reads.values()), 'read')} went wrong"
    if (card := judge.recording.predicted_for) and (close := judge.if_it_is_close(limited_by)):
        limited_by, sentence = "unclear", close
    return Verdict(limited_by, f"Predicted for {card}. {sentence}." if card else f"{sentence}.")


def _limit(gains: Gains, busy: float) -> Limit:
    """Waits are blamed for a good part of the idle time. A graph is more work, so its gain counts half."""
    if busy >= BUSY_ENOUGH * gains.step:
        return "device"
    enough = max(_WORTH_NAMING * gains.step, (gains.step - busy) / 3, (gains.of_graph or 0) / 2)
    return "waits" if (gains.of_all_waits or 0) >= enough else "host"


class _Judge:
    def __init__(self, steady: Steady, subject: str) -> None:
        self.steady, self.steps, self.b = steady, steady.typical, steady.total
        self.recording = recording = self.steps[0].recording
        self.subject = "the prompt" if self.b.n_prompts == self.b.n_steps else subject
        self.has_gpus = len({track.device for track in recording.tracks}) > 1
        self.unexplained = self.b.idle.get(causes.UNEXPLAINED, 0)
        self.idle = self.b.duration - self.b.busy - self.unexplained
        times = Counter(self.b.idle) + Counter({causes.LAUNCHING: self.b.in_launches})
        known = sorted(times.keys() - {causes.TRACING, causes.UNEXPLAINED})
        self.cause = max(known, key=times.__getitem__, default=causes.BETWEEN_OPERATIONS)  # of most idle time
        self.gains = gains_of(steady)
        # In a prediction, we know that the gap between two queued operations is the GPU's own.
        own_gaps = min(self.b.idle.get(causes.BETWEEN_OPERATIONS, 0), GPU.between * self.b.n_ops)
        self.at_work = self.b.least_busy + (own_gaps if recording.predicted_for else 0)
        threads, per_step = recording.launching_threads, steady.waits_per_step
        waits = (Wait(recording, span) for step in self.steps for span in step.waits)
        own = [each.span for each in waits if each.is_the_loops_own and per_step.get(each.place)]
        self.waits = by_place(recording, [span for span in own if recording.threads[span.thread] in threads])

    def verdict(self) -> Verdict:
        b, info, limits = self.b, self.recording.info, f"limits {self.subject}"
        if info and info.device == "interpreter":
            reason = "it has no queue, so each launch does its own work, in Python"
            return Verdict("device", f"The interpreter {limits}: {reason}")
        if self.steady.is_behind_set_up:
            why = "the device was still on earlier work while the host went through them; run more steps"
            return Verdict("unclear", f"These steps do not show what {limits}: {why}")
        # Only the time in which the device surely worked counts, and not the time that tracing added.
        if self.at_work + self.unexplained >= BUSY_ENOUGH * max(1, b.duration - b.in_tracing):
            return Verdict("device", f"The device {limits}: {self._busy()}")
        if not b.n_launches:
            why = f"so it cannot say why {self._idle()}; record the CPU's activity too"
            return Verdict("unclear", f"The file has no launches, {why}")
        if cold_start := self._cold_start():
            return Verdict("unclear", cold_start)
        if after_every_launch := self._waits_after_every_launch():
            return Verdict("waits", f"Waiting after every launch {limits}: {after_every_launch}")
        if self._would_gain_most_without_waits():
            return Verdict("waits", f"Waiting {limits}: {self._waiting()}")
        what, why = self._host()
        return Verdict("host", f"{what} {limits}: {why}")

    def if_it_is_close(self, limited_by: Limit) -> str:
        """A predicted host's speed is only a range. This says so if the two ends give different verdicts."""
        assert self.recording.info
        if self.gains.why_none or self.recording.info.host_range == (1, 1):
            return ""
        if _limit(self.gains, busy := self.at_work / self.b.n_steps) != limited_by:
            return ""  # the verdict has another ground, such as a wait after every launch
        fast, slow = (_limit(Gains(self.steady, each), busy) for each in self.recording.info.host_range)
        if fast == slow:
            return ""
        limits = f"{_NOUNS[fast]} would limit {self.subject}, and with a slow one {_NOUNS[slow]}"
        return f"It is close: with a fast host {limits}"

    # The device

    def _busy(self) -> str:
        b, kernels = self.b, by_kernel(self.b.times)
        ((kernel, time),) = kernels.most_common(1)
        least = f"{b.share(b.least_busy):.0%} to " if b.busy_is_upper_bound else ""
        who = "at least one GPU" if self.has_gpus else "it"
        busy = f"{who} is busy {least}{b.share(b.busy):.0%} of the time"
        if (in_gaps := b.share(self.at_work - b.least_busy)) >= _WORTH_NAMING:
            return (
                f"{busy}, and spends {in_gaps:.0%} between queued kernels; fewer and larger ones would help"
            )
        name = "copies" if kernel == "copy" else kernel if len(kernel) <= 32 else kernel[:31] + "…"
        where = f"{time / max(1, kernels.total()):.0%} of that in {name}"
        if b.share(self.unexplained) >= _WORTH_NAMING:
            where = f"and probably {b.share(self.unexplained):.0%} more on work not in the file"
        elif kernel != "copy" and (speed := self._speed(kernel, max(1, time))):
            where = "and in its kernels it" if kernel == TIMED_AS_ONE else f"{where}, which"
            return f"{busy}, {where} {speed}{self._stages()}"
        only = "only less work on the device would shorten the run"
        if not self.waits or b.share(total_time(self.recording, self.waits[0])) < _WORTH_NAMING:
            return f"{busy}, {where}, so {only}"
        cause, words = self._worst_wait()
        advice = f". To free the host, {cause.remedy}. But" if cause.remedy else ", but"
        return f"{busy}, {where}; the host waits {words}{advice} {only}"

    def _speed(self, kernel: str, time: int) -> str:
        """Empty if the kernel's work is not known."""
        bandwidth, flops = by_kernel(self.b.bytes)[kernel] / time, by_kernel(self.b.flops)[kernel] / time
        if flops > 4 * bandwidth:  # it uses each byte many times, so memory is not the limit
            return f"computes at {flops:,.0f} GFLOP/s"
        speed = f"reads memory at {bandwidth:,.1f} GB/s"
        if ceiling := self.recording.info and self.recording.info.bandwidth:
            speed += f"{' of' if bandwidth <= ceiling else ', above'} a measured {ceiling:,.1f}"
        return speed if bandwidth else ""

    def _stages(self) -> str:
        stages = self.b.stages.values()
        if (n := len(stages)) < 2:
            return ""
        if (at_once := sum(stages) / max(1, self.b.busy)) >= _OVERLAP_WORTH_NAMING:
            return f"; micro-batches keep {at_once:.1f} of its {n} stages working at once"
        return f"; its {n} stages only take turns, since each needs the result of the one before"

    def _idle(self) -> str:
        if self.b.in_launches > self.idle:  # that figure would say little
            return "the device keeps running out of work"
        least = "at least " if self.b.busy_is_upper_bound else ""
        who = "every GPU" if self.has_gpus else "the device"
        is_uneven = self.b.duration > _UNEVEN * self.b.n_steps * self.steady.duration
        when = " (mostly in a few slow steps)" if is_uneven else ""
        return f"{who} is idle {least}{self.b.share(self.idle):.0%} of the time{when}"

    # The waits

    def _waits_after_every_launch(self) -> str:
        b, kinds = self.b, Counter(span.kind for group in self.waits for span in group)
        if "blocking launch" not in kinds and kinds.total() < max(b.n_launches, _MANY_WAITS * b.n_steps):
            return ""
        cause, times = self._worst_wait()[0], counted(round(kinds.total() / b.n_steps), "time")
        remedy = f"; {cause.remedy}" if cause.remedy else ""
        return f"the queue runs dry {times} a {self.recording.step_word}, and {self._idle()}{remedy}"

    def _would_gain_most_without_waits(self) -> bool:
        if not self.gains.why_none:
            return bool(self.waits) and _limit(self.gains, self.at_work / self.b.n_steps) != "host"
        # A rule of thumb: the host would use its blocked time for what it now does while the device is idle.
        b, blocked = self.b, sum(total_time(self.recording, group) for group in self.waits)
        if self.cause == causes.WORKING:  # which may be so long that the device would starve all the same
            return blocked > 0 and b.busy >= BUSY_ENOUGH * (b.duration - blocked)
        return 2 * blocked >= max(1, self.idle + b.in_launches)

    def _worst_wait(self) -> tuple[Cause, str]:
        """Why the place that waits most does so, and a few words on its waits."""
        spans, n = self.waits[0], self.b.n_steps
        waits = [Wait(self.recording, span) for span in spans]
        longest = max(waits, key=lambda wait: wait.duration)
        what, details = longest.span.name, []
        if len(spans) >= 2 * n:
            noun = "pageable copy" if spans[0].kind == "pageable copy" else "wait"
            what = counted(round(len(spans) / n), noun)
            details.append(f"the longest {duration(longest.duration)}")
        if longest.copy and longest.copy.bytes:
            details.append(f"for {size(longest.copy.bytes)}")
        if longest.where:
            details.append(f"in {short_path(longest.where)}")
        words = f"{duration(total_time(self.recording, spans) / n)} a {self.recording.step_word} in {what}"
        return latest_in_loop(waits).cause, f"{words} ({' '.join(details)})" if details else words

    def _waiting(self) -> str:
        cause, words = self._worst_wait()
        name = self._other_work()[0] if self.cause == causes.WORKING else ""
        idle = f"{self._idle()}, most of all during {name}" if name else self._idle()
        reason = f"the host spends {words}, because {cause.reason}, and cannot queue work meanwhile"
        return f"{reason}, so {idle}; {cause.remedy}" if cause.remedy else f"{reason}, so {idle}"

    # The host

    def _other_work(self) -> tuple[str, str]:
        """The name and the kind of the call during which the device is idle for longest."""
        return max(self.b.idle_in, key=self.b.idle_in.__getitem__, default=("", ""))

    def _cold_start(self) -> str:
        """If there is only one step it may be the first, which says nothing about those that would follow."""
        if len(self.steps) > 1 or self.cause != causes.WORKING:
            return ""
        (step,), half = self.steps, self.b.idle[causes.WORKING] / 2
        slow = [span for span in slow_calls(self.recording) if step.begin <= span.begin < step.end]
        idle, remedy = f"{self.subject}: {self._idle()}, most of all", "run a few steps before you record"
        if (loading := sum(time_loading(self.recording, span) for span in slow)) > half:
            why = f"CUDA takes {duration(loading)} to load kernels at their first use"
            return f"Loading code limits {idle} because {why}; {remedy}"
        if sum(span.end - span.begin for span in slow) <= half:
            return ""
        if slow[0].source:
            why = "a kernel is compiled at its first launch, so time the later ones"
            return f"First launches limit {idle} during {slow[0].name}, which waits for nothing; {why}"
        name = slow[0].name
        why = "in which CUDA loads code" if LOADS_CODE.search(name) else "which does not wait for the device"
        return f"Slow calls limit {idle} during {name}, {why}; that is usual at the start, so {remedy}"

    def _host(self) -> tuple[str, str]:
        """What it is of the host's that limits the run, and why."""
        b, idle = self.b, self._idle()
        if self.cause == causes.WORKING:
            return "The host's other work", self._about_other_work()
        if self.cause in (causes.BETWEEN_OPERATIONS, causes.BETWEEN_STREAMS):
            return "Starting operations", f"{idle}, mostly {self.cause}; fewer and larger kernels would help"
        if self.cause != causes.LAUNCHING:
            return "The trip through the host", f"{idle}, mostly while {self.cause}"
        cost, work = duration(b.phases["enqueue"] / b.n_launches), duration(b.busy / b.n_launches)
        work = f"at most {work}" if b.busy_is_upper_bound else work
        why = f"the host spends {cost} on a launch that gives the device {work} of work, so {idle}"
        return "Launching", f"{why}; a CUDA graph or a larger batch would help"

    def _about_other_work(self) -> str:
        name, kind = self._other_work()
        if kind == "work":  # our own loop's, which does run beside the device's
            return f"it outlasts the queued kernels, so {self._idle()}"
        remedy = "do that work ahead of time, or while the device has work queued"
        if "DataLoader" in name:
            name, remedy = "the DataLoader", "give it more num_workers"
        elif not name and self.recording.script_files:
            name = "the script's own code"
        elif not name:
            name = "code that the file does not name"
            remedy = "record with_stack=True or NVTX ranges to see which"
        return f"{self._idle()}, most of all during {name}; {remedy}"
