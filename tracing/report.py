"""A recording's figures as plain data: what `streamscope report --json` prints."""

from dataclasses import replace
from typing import Any

from streamscope.tracing.breakdown import PHASES, Breakdown, Path, breakdown, by_kernel, path_of
from streamscope.tracing.recording import Recording
from streamscope.tracing.steps import Step, step, step_numbers, token_number
from streamscope.tracing.track import NEVER
from streamscope.tracing.verdict import verdict

Figures = dict[str, Any]


def report(recording: Recording, *, with_tokens: bool = True) -> Figures:
    prompt, decode, tokens = Breakdown(), Breakdown(), []
    prompt_ends = 0
    for each in (step(recording, number) for number in step_numbers(recording)):
        if not each.token:
            continue
        part = breakdown(each)
        if with_tokens:
            tokens.append(_token(each) | figures(part))
        if each.n_prompt_tokens:
            prompt += part
            prompt_ends = each.copy.end if each.copy and each.copy.end != NEVER else 0
        elif each.begin < prompt_ends:
            # The host has not waited for the prompt. This time is the prompt's, and this token's comes later.
            prompt += replace(part, n_steps=0, n_tokens=0, depth_at_return=0, reads={})
            decode += Breakdown(1, 1, depth_at_return=part.depth_at_return, reads=part.reads)
        else:
            decode += part
    info = recording.info
    parts = {
        name: figures(total) | {"verdict": verdict(total, info) if info else ""} if total.n_steps else None
        for name, total in [("prompt", prompt), ("decode", decode)]
    }
    longer = parts["prompt" if prompt.duration > decode.duration else "decode"]
    return {
        "run": vars(info) if info else None,
        "switches": [
            {"from_token": recording.first_step + recording.steps.count_at(each.time - 1) + 1}
            | {"device": each.device, **each.switches}
            for each in recording.switches
        ],
        "clock_error_ns": recording.clock_error,
        "verdict": longer["verdict"] if longer else "No token was completed.",
        "stop": recording.stops[-1].reason if recording.stops else None,
        "failure": recording.failure.message if recording.failure else None,
        "fault": _fault(recording),
        "discarded_steps": len(recording.discards),
        **parts,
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
