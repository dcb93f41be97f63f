"""Where a token's time went, as a few lines of text."""

from statistics import fmean, median_low

from streamscope.tracing.recording import NEVER, Recording
from streamscope.tracing.steps import HostTime, step
from streamscope.tracing.units import counted, duration

_MEANINGS = {
    "enqueue": "in decode(), which queues the work and returns",
    "wait": "in synchronize(), while the kernels run",
    "copy": "in synchronize(), while the logits are copied",
    "sample": "choosing the token",
    "other": "waking up, taking the logits, printing",
}
_MEANINGS_WITHOUT_A_QUEUE = _MEANINGS | {
    "enqueue": "in decode(), which here does all the work itself",
    "wait": "in synchronize(), with nothing to wait for",
    "copy": "none: the copy blocked inside decode()",
}


def summary(recording: Recording) -> str:
    """Over the tokens after the prompt, or over the prompt if there were none."""
    n_steps = len(recording.decodes)
    times, depths, counts = [], [], []
    for each in (step(recording, number) for number in range(1 if n_steps > 1 else 0, n_steps)):
        if each.end != NEVER:
            times.append(each.host_time())
            depths.append(recording.depth_at(each.decode.end))
            counts.append(len(each.ops))
    if not times or not recording.info:
        return "No token was completed."

    mean = HostTime(*map(fmean, zip(*times, strict=True)))
    total, info = sum(mean), recording.info
    meanings = _MEANINGS_WITHOUT_A_QUEUE if info.device == "interpreter" else _MEANINGS
    heading = (
        f"Where a token's time went: {duration(total)}, or {1e9 / total:.1f} tokens/s "
        f"(mean of {counted(len(times), 'token')})"
        if n_steps > 1
        else f"Where the prompt's time went: {duration(total)}"
    )
    return "\n".join(
        [
            f"{info.model} on {info.device_description}; {info.dtype}, {recording.switches['launch']} launch",
            heading,
            *(
                f"  {name:<8}{duration(part):>9}{part / total:>7.1%}   {meanings[name]}"
                for name, part in mean._asdict().items()
            ),
            f"When decode() returned, {median_low(depths)} of its {median_low(counts)} operations "
            "were still queued (median).",
        ]
    )
