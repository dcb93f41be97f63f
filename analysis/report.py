"""A recording's figures as plain data: what `streamscope report --json` prints."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from msgspec.structs import asdict

from streamscope.analysis.breakdown import Breakdown, breakdown, by_kernel
from streamscope.analysis.callers import CallPath, path_of
from streamscope.analysis.overall import Figures, overall
from streamscope.analysis.phases import PHASES
from streamscope.analysis.program_verdict import program_verdict
from streamscope.analysis.runs import main_run
from streamscope.analysis.steps import Step, all_steps, token_number
from streamscope.analysis.verdict import verdict
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import RunInfo
from streamscope.tracing.track import NEVER

_COUNTS = ("n_steps", "n_tokens", "reads", "depth_at_return", "n_ops", "n_launches", "launch_time")


@dataclass
class _Totals:
    prompt: Breakdown = field(default_factory=Breakdown)
    decode: Breakdown = field(default_factory=Breakdown)
    by_kernel: Breakdown = field(default_factory=Breakdown)  # those of `decode` that were timed so

    def add(self, step: Step, part: Breakdown, prompt_ends: int) -> None:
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

    def figures(self, info: RunInfo | None) -> Figures:
        def judged(total: Breakdown) -> Figures | None:
            if not total.n_steps:
                return None
            return figures(total) | {"verdict": verdict(total, info) if info else ""}

        prompt, decode = judged(self.prompt), judged(self.decode)
        longer = prompt if self.prompt.duration > self.decode.duration else decode
        sentence = longer["verdict"] if longer else "No token was completed."
        by_kernel = judged(self.by_kernel) if self.decode.n_timed_together else None
        return {"prompt": prompt, "decode": decode, "decode_by_kernel": by_kernel, "verdict": sentence}


def report(recording: Recording, *, with_tokens: bool = True) -> Figures:
    """Over the whole recording, over each set of switches, and for each token."""
    whole, by_switches = _Totals(), defaultdict[int, _Totals](_Totals)
    tokens, prompt_ends = [], 0
    for step in all_steps(recording):
        if not step.token:
            continue
        part = breakdown(step)
        if step.n_prompt_tokens:
            prompt_ends = step.copy.end if step.copy and step.copy.end != NEVER else 0
        for totals in (whole, by_switches[recording.switches.count_at(step.begin)]):
            totals.add(step, part, prompt_ends)
        if with_tokens:
            tokens.append(_token(step) | figures(part))
    sets = [
        {
            "from_token": recording.first_step + recording.steps.count_at(switched.time - 1) + 1,
            "device": switched.device,
            "values": switched.switches,
            **by_switches[n].figures(recording.info),
        }
        for n, switched in enumerate(recording.switches, 1)
        if n in by_switches or len(recording.switches) == 1
    ]
    totals_of_all = whole.figures(recording.info)
    if len(sets) > 1:  # a verdict on a mixture would mean nothing
        totals_of_all["verdict"] = sets[-1]["verdict"]
    if not recording.has_tokens and recording.steps:
        totals_of_all |= _of_steps(recording, with_each=with_tokens)
    return {
        "run": asdict(recording.info) if recording.info else None,
        "clock_error_ns": recording.clock_error,
        "overall": overall(recording) | {"unchecked": recording.unchecked},
        **totals_of_all,
        "switches": sets,
        "stop": recording.stops[-1].reason if recording.stops else None,
        "failure": recording.failure.message if recording.failure else None,
        "cut_short": recording.cut_because,
        "fault": _fault(recording),
        "discarded_steps": len(recording.discards),
        "tokens": tokens,
    }


def _of_steps(recording: Recording, *, with_each: bool) -> Figures:
    """What a run with no tokens has in their place."""
    run, total, steps = main_run(recording), Breakdown(), []
    for step in all_steps(recording):
        part = breakdown(step, with_calls=with_each)
        if step.number in run.numbers:
            total += part
        if with_each:
            about = {"number": step.number + 1, "name": step.name, "at_ns": step.begin}
            steps.append(about | _without_tokens(figures(part)))
    return {"verdict": program_verdict(total, run), "total": _without_tokens(figures(total)), "steps": steps}


def _without_tokens(of_steps: Figures) -> Figures:
    del of_steps["tok_s"], of_steps["host"]["reads"], of_steps["queue"]["depth_when_decode_returned"]
    calls = of_steps["host"]["calls_ns"]
    of_steps["host"]["calls_ns"] = {
        "(no recorded call)" if name == _named(()) else name: calls[name] for name in calls
    }
    for rates in (of_steps["device"], *of_steps["device"]["kernels"]):  # a profile has no kernel's bytes
        rates.pop("gb_s")
        rates.pop("gflop_s", None)
    return of_steps


def figures(b: Breakdown) -> Figures:
    runs, n_bytes, flops = by_kernel(b.runs), by_kernel(b.bytes), by_kernel(b.flops)
    return {
        "steps": b.n_steps,
        "duration_ns": b.duration,
        "tok_s": b.tokens_per_s,
        "host": {
            "phases_ns": {phase: b.phases.get(phase, 0) for phase in PHASES},
            "calls_ns": _largest_first({_named(path): time for path, time in b.calls.items()}),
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


def _token(step: Step) -> Figures:
    token, read, source = step.token, step.read, None
    assert token
    if read and read.position is not None:
        source = token_number(step.recording, read.position, read.time)
    return {
        "number": step.number + 1,
        "id": token.id,
        "text": token.text,
        "prompt_tokens": step.n_prompt_tokens,
        "timed_by_kernel": step.is_timed_by_kernel,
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
        "reported_by": _named(path_of(recording.span_at(fault.time))),
        "faulty_operation" if fault.is_exact else "last_finished_operation": op.info.title if op else None,
        "enqueued_since": n_since,
    }


def _named(path: CallPath) -> str:
    return " > ".join(path) or "(the loop itself)"


def _largest_first(times: dict[str, float]) -> dict[str, int]:
    return {name: round(time) for name, time in sorted(times.items(), key=lambda item: -item[1])}
