"""A recording's figures as plain data: what `streamscope report --json` prints."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from streamscope.tracing.breakdown import PHASES, Breakdown, Path, breakdown, by_kernel, path_of
from streamscope.tracing.recording import Recording
from streamscope.tracing.records import RunInfo
from streamscope.tracing.steps import Step, step, step_numbers, token_number
from streamscope.tracing.track import NEVER
from streamscope.tracing.verdict import verdict

Figures = dict[str, Any]

_COUNTS = ("n_steps", "n_tokens", "reads", "depth_at_return", "n_ops", "n_launches", "launch_time")


@dataclass
class _Totals:
    prompt: Breakdown = field(default_factory=Breakdown)
    decode: Breakdown = field(default_factory=Breakdown)

    def add(self, of: Step, part: Breakdown, prompt_ends: int) -> None:
        if of.n_prompt_tokens:
            self.prompt += part
        elif of.begin >= prompt_ends:
            self.decode += part
        else:  # the host has not waited: this time is the prompt's, and the token's comes later
            own = {name: getattr(part, name) for name in _COUNTS}
            self.prompt += replace(part, **{name: getattr(Breakdown(), name) for name in own})
            self.decode += Breakdown(**own)

    def figures(self, info: RunInfo | None) -> Figures:
        parts = {
            name: figures(total) | {"verdict": verdict(total, info) if info else ""}
            if total.n_steps
            else None
            for name, total in vars(self).items()
        }
        longer = parts["prompt" if self.prompt.duration > self.decode.duration else "decode"]
        return parts | {"verdict": longer["verdict"] if longer else "No token was completed."}


def report(recording: Recording, *, with_tokens: bool = True) -> Figures:
    """Over the whole recording, over each set of switches, and for each token."""
    whole, by_switches = _Totals(), defaultdict[int, _Totals](_Totals)
    tokens, prompt_ends = [], 0
    for each in (step(recording, number) for number in step_numbers(recording)):
        if each.token:
            part = breakdown(each)
            if each.n_prompt_tokens:
                prompt_ends = each.copy.end if each.copy and each.copy.end != NEVER else 0
            for totals in (whole, by_switches[recording.switches.count_at(each.begin)]):
                totals.add(each, part, prompt_ends)
            tokens += [_token(each) | figures(part)] if with_tokens else []
    sets = [
        {"from_token": recording.first_step + recording.steps.count_at(each.time - 1) + 1}
        | {"device": each.device, "values": each.switches, **by_switches[n].figures(recording.info)}
        for n, each in enumerate(recording.switches, 1)
        if n in by_switches or len(recording.switches) == 1
    ]
    return {
        "run": vars(recording.info) if recording.info else None,
        "clock_error_ns": recording.clock_error,
        **whole.figures(recording.info),
        **({"verdict": sets[-1]["verdict"]} if len(sets) > 1 else {}),  # one on a mixture would mean nothing
        "switches": sets,
        "stop": recording.stops[-1].reason if recording.stops else None,
        "failure": recording.failure.message if recording.failure else None,
        "fault": _fault(recording),
        "discarded_steps": len(recording.discards),
        "tokens": tokens,
    }


def figures(b: Breakdown) -> Figures:
    runs, n_bytes, flops = by_kernel(b.runs), by_kernel(b.bytes), by_kernel(b.flops)
    return {
        "steps": b.n_steps,
        "duration_ns": b.duration,
        "tok_s": b.n_tokens * 1e9 / max(1, b.duration),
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
            "gb_s": b.bandwidth,
            "streams_busy_ns": dict(b.streams),
            "idle_ns": _largest_first(dict(b.idle)),
            "kernels": [
                {"name": name, "runs": runs[name], "time_ns": time}
                | {"gb_s": n_bytes[name] / max(1, time), "gflop_s": flops[name] / max(1, time)}
                for name, time in by_kernel(b.times).most_common()
            ],
        },
        "queue": {
            "operations": b.n_ops,
            "launches": b.n_launches,
            "mean_launch_ns": round(b.launch_time / max(1, b.n_launches)),
            "mean_delay_ns": round(b.delay / max(1, b.n_started)),
            "max_delay_ns": b.max_delay,
            "mean_depth": b.depth_time / max(1, b.duration),
            "max_depth": b.max_depth,
            "depth_when_decode_returned": b.depth_at_return / b.n_steps,
        },
    }


def _token(of: Step) -> Figures:
    token, read = of.token, of.read
    assert token
    source = (
        None
        if read is None or read.position is None
        else token_number(of.recording, read.position, read.time)
    )
    return {
        "number": of.number + 1,
        "id": token.id,
        "text": token.text,
        "prompt_tokens": of.n_prompt_tokens,
        "read": read.freshness if read else None,
        "read_from_token": source,
    }


def _fault(recording: Recording) -> Figures | None:
    if not (fault := recording.fault):
        return None
    op = recording.op_before(fault.place)
    return {
        "message": fault.message,
        "reported_by": _named(path_of(recording.span_at(fault.time))),
        "faulty_operation" if fault.is_exact else "last_finished_operation": op.info.title if op else None,
        "enqueued_since": sum(
            each.stream != op.stream or each.number > op.number
            for each in recording.ops_enqueued(op.enqueued, fault.time)
        )
        if op
        else None,
    }


def _named(path: Path) -> str:
    return " > ".join(path) or "(the loop itself)"


def _largest_first(times: dict[str, float]) -> dict[str, int]:
    return {name: round(time) for name, time in sorted(times.items(), key=lambda item: -item[1])}
