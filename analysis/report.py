"""A recording's figures as plain data: what `streamscope report --json` prints."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from msgspec.structs import asdict

from streamscope.analysis.breakdown import Breakdown, breakdown, by_kernel
from streamscope.analysis.callers import CallPath, path_of
from streamscope.analysis.gains import gains_of
from streamscope.analysis.guesses import speculation
from streamscope.analysis.loop_waits import loop_waits
from streamscope.analysis.overall import Figures, overall
from streamscope.analysis.phases import PHASES
from streamscope.analysis.requests import serving_figures
from streamscope.analysis.steady import Steady, steady, steady_of
from streamscope.analysis.steps import Step, all_steps, step, token_number
from streamscope.analysis.verdict import verdict
from streamscope.analysis.waits import WaitPlace
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import Switched
from streamscope.tracing.requests import RequestLog
from streamscope.tracing.track import NEVER

OUTSIDE_ANY_CALL = "(the loop itself)"
_COUNTS = ("n_steps", "n_tokens", "reads", "depth_at_return", "n_ops", "n_launches", "launch_time")


@dataclass
class _Totals:
    """Of steps that gave tokens."""

    prompt: Breakdown = field(default_factory=Breakdown)
    decode: Breakdown = field(default_factory=Breakdown)
    by_kernel: Breakdown = field(default_factory=Breakdown)  # those of `decode` that were timed so
    numbers: list[int] = field(default_factory=list)

    def add(self, step: Step, part: Breakdown, prompt_ends: int) -> None:
        self.numbers.append(step.number)
        if step.n_prompt_tokens:
            self.prompt += part
        elif step.begin >= prompt_ends:
            self.decode += part
            if step.is_timed_by_kernel:
                self.by_kernel += part
        else:  # the host did not wait, so the device is still on the prompt: the time counts as the prompt's
            counts = {name: getattr(part, name) for name in _COUNTS}
            self.prompt += replace(part, **{name: getattr(Breakdown(), name) for name in _COUNTS})
            self.decode += Breakdown(**counts)

    def figures(self, recording: Recording, sentence: str) -> Figures:
        steps = [step(recording, number) for number in self.numbers]
        result: Figures = {"prompt": None, "decode": None, "decode_by_kernel": None, "verdict": sentence}
        if self.prompt.n_steps:
            prompts = Steady([each for each in steps if each.n_prompt_tokens and each.on_device.end != NEVER])
            result["prompt"] = figures(self.prompt) | {"verdict": verdict(prompts).sentence}
        if self.decode.n_steps:
            result["decode"] = figures(self.decode) | {"verdict": sentence}
        if self.decode.n_timed_together and self.by_kernel.n_steps:
            timed = steady_of([each for each in steps if each.is_timed_by_kernel])
            result["decode_by_kernel"] = figures(self.by_kernel) | {"verdict": verdict(timed).sentence}
        return result


def report(recording: Recording, *, with_steps: bool = True) -> Figures:
    """Over the whole recording, over its steady steps, over each set of switches, and for each step."""
    whole, by_switches = _Totals(), defaultdict[int, _Totals](_Totals)
    total, steps, prompt_ends = Breakdown(), [], 0
    for each in all_steps(recording):
        if not (with_steps or each.tokens):
            continue
        part = breakdown(each)
        if with_steps:
            steps.append(_step(each) | figures(part))
        if not each.is_partial:
            total += part
        if each.n_prompt_tokens:
            has_copy = each.copy and each.copy.end != NEVER and not recording.is_server
            prompt_ends = each.copy.end if each.copy and has_copy else 0
        for totals in (whole, by_switches[recording.switches.count_at(each.begin)]) if each.tokens else ():
            totals.add(each, part, prompt_ends)
    last = steady(recording)
    (limited_by, sentence), worth = verdict(last), gains_of(last)
    in_steps: dict[WaitPlace, Figures] = {place: {"per_step": n} for place, n in last.waits_per_step.items()}
    for place, gain in worth.of_waits.items():
        in_steps.setdefault(place, {}).update(blocked_ns=worth.blocked(place), gain_ns=gain)

    def sentence_at(time: int) -> str:
        """Most runs have one set of switches, and its verdict is the one above."""
        return sentence if len(recording.switches) == 1 else verdict(steady(recording, time)).sentence

    sets = [
        {
            "from_token": recording.first_step + recording.steps.count_at(switched.time - 1) + 1,
            "device": switched.device,
            "values": switched.switches,
            **_of_the_requests(recording, switched.time, recording.switches[n : n + 1]),
            **by_switches[n].figures(recording, sentence_at(switched.time)),
        }
        for n, switched in enumerate(recording.switches, 1)
        if n in by_switches or len(recording.switches) == 1
    ]
    return {
        "run": asdict(recording.info) if recording.info else None,
        "clock_error_ns": recording.clock_error,
        "overall": overall(recording, in_steps),
        "steady": {
            "steps": len(last.steps),
            "first": last.steps[0].number + 1 if last.steps else None,
            "last": last.steps[-1].number + 1 if last.steps else None,
            "duration_ns": last.duration,
            "busy_ns": last.busy,
            "limited_by": limited_by,
            "gain_without_waits_ns": worth.of_all_waits,
            "gain_as_graph_ns": worth.of_graph,
            "no_gains_because": worth.why_none or None,
        },
        "loop": loop_waits(recording) if recording.kind == "script" else None,
        **_of_the_requests(recording, 0, []),
        "requests": list(map(_request, recording.requests.values())),
        **whole.figures(recording, sentence),
        "total": figures(total) if total.n_steps else None,
        "switches": sets,
        "stop": recording.stops[-1].reason if recording.stops else None,
        "failure": recording.failure.message if recording.failure else None,
        "cut_short": recording.cut_because,
        "fault": _fault(recording),
        "discarded_steps": len(recording.discards),
        "steps": steps,
        "tokens": [each | token for each in steps for token in each["tokens"]],
    }


def figures(b: Breakdown) -> Figures:
    """A figure that these steps do not have is left out: a profile has no tokens, and no kernel's bytes."""
    runs, n_bytes, flops = by_kernel(b.runs), by_kernel(b.bytes), by_kernel(b.flops)
    has_rates = b.n_tokens or any(n for kernel, n in n_bytes.items() if kernel not in ("copy", "memset"))
    between = OUTSIDE_ANY_CALL if b.n_tokens else "(no recorded call)"
    result: Figures = {
        "steps": b.n_steps,
        "duration_ns": b.duration,
        "tok_s": b.tokens_per_s,
        "host": {
            "phases_ns": {phase: b.phases.get(phase, 0) for phase in PHASES},
            "calls_ns": _largest_first({_named(path) or between: time for path, time in b.calls.items()}),
            "waits": [
                {
                    "call": _named(path),
                    "count": count,
                    "during_ns": _largest_first({what: t for (of, what), t in b.waits.items() if of == path}),
                }
                for path, count in b.n_waits.items()
            ],
            "reads": dict(b.reads),
        },
        "device": {
            "busy_ns": b.busy,
            "least_busy_ns": b.least_busy,
            "busy_is_upper_bound": b.busy_is_upper_bound,
            "gb_s": b.bandwidth,
            "streams_busy_ns": dict(b.streams),
            "idle_ns": _largest_first(dict(b.idle)),
            "kernels": [
                {
                    "name": name,
                    "runs": runs[name],
                    "time_ns": time,
                    "gb_s": n_bytes[name] / max(1, time),
                    "gflop_s": flops[name] / max(1, time),
                }
                for name, time in by_kernel(b.times).most_common()
            ],
        },
        "queue": {
            "operations": b.n_ops,
            "launches": b.n_launches,
            "timed_with_launch": b.n_on_empty_queue,
            "mean_launch_ns": round(b.launch_time / max(1, b.n_launches)),
            "mean_delay_ns": round(b.delay / max(1, b.n_started)),
            "max_delay_ns": b.max_delay,
            "mean_depth": b.depth_time / max(1, b.duration),
            "max_depth": b.max_depth,
            "depth_when_decode_returned": b.depth_at_return / b.n_steps,
        },
    }
    if not b.n_tokens:
        del result["tok_s"], result["host"]["reads"], result["queue"]["depth_when_decode_returned"]
    for rates in [] if has_rates else [result["device"], *result["device"]["kernels"]]:
        del rates["gb_s"]
        rates.pop("gflop_s", None)
    return result


def _of_the_requests(recording: Recording, begin: int, until: list[Switched]) -> Figures:
    end = until[0].time - 1 if until else NEVER
    guessed, served = speculation(recording, begin, end), None
    if recording.is_server and recording.steps:
        served = serving_figures(recording, max(begin, recording.steps[0].time), end)
    return {"serving": served and served._asdict(), "speculation": guessed and guessed._asdict()}


def _request(log: RequestLog) -> Figures:
    return {
        "sequence": log.arrived.sequence,
        "at_ns": log.arrived.since,
        "prompt_tokens": log.arrived.n_tokens,
        "cached_tokens": log.n_cached,
        "answer_tokens": len(log.tokens),
        "first_token_ns": log.tokens[0].time - log.arrived.since if log.tokens else None,
        "preemptions": sum(each.state == "preempted" for each in log.moves),
        "state": log.state_at(NEVER),
        "prompt": log.arrived.text,
        "answer": log.text_at(NEVER),
    }


def _step(of: Step) -> Figures:
    read, source = of.read, None
    if read and read.position is not None:
        source = token_number(of.recording, read.position, read.time)
    return {
        "number": of.number + 1,
        "name": of.name,
        "at_ns": of.begin,
        "is_set_up": of.is_partial,
        "tokens": [{"sequence": each.sequence, "id": each.id, "text": each.text} for each in of.tokens],
        "batch": [part._asdict() for part in of.batch],
        "prompt_tokens": of.n_prompt_tokens,
        "timed_by_kernel": of.is_timed_by_kernel,
        "read": read.freshness if read else None,
        "read_from_token": source,
    }


def _fault(recording: Recording) -> Figures | None:
    if not (fault := recording.fault):
        return None
    op, n_since = recording.op_before(fault.place), None
    if op:
        since = recording.ops_enqueued(op.enqueued, fault.time)
        n_since = sum(each.stream != op.stream or each.number > op.number for each in since)
    return {
        "message": fault.message,
        "reported_by": _named(path_of(recording.span_at(fault.time))) or OUTSIDE_ANY_CALL,
        "faulty_operation" if fault.is_exact else "last_finished_operation": op.info.title if op else None,
        "enqueued_since": n_since,
    }


def _named(path: CallPath) -> str:
    return " > ".join(path)


def _largest_first(times: dict[str, float]) -> dict[str, int]:
    return {name: round(time) for name, time in sorted(times.items(), key=lambda item: -item[1])}
