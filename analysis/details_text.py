"""Steps as text: a row for each, and their mean in detail."""

from collections.abc import Iterator
from itertools import islice

from streamscope.analysis.intervals import at_most
from streamscope.analysis.overall import Figures
from streamscope.common.text import one_line
from streamscope.common.units import counted, duration

_NAME_WIDTH, _MOST_ROWS, _MOST_WAITS, _MOST_REQUESTS = 44, 14, 3, 40


def step_table(steps: list[Figures], word: str, *, marks_timed: bool) -> Iterator[str]:
    """Each row ends with the step's tokens, or else with its name."""
    ending = f"{'read':<16}text" if any(each["tokens"] for each in steps) else "name"
    yield f"{word:>6}{'time':>10}{'enqueue':>10}{'wait':>10}{'busy':>6}{'launches':>10}{'depth':>7}  {ending}"
    for step in steps:
        row = _row(step, "*" if marks_timed and step["timed_by_kernel"] else "")
        source = f" ({step['read_from_token']}'s)" if step["read"] in ("stale", "torn") else ""
        if step["tokens"]:
            text = "|".join(token["text"] for token in step["tokens"])
            yield f"{row}{(step['read'] or '') + source:<16}{one_line(text)}"
        else:
            yield f"{row}{one_line(step['name']):.60}".rstrip()


def _row(step: Figures, mark: str) -> str:
    phases, device, queue, total = (
        step["host"]["phases_ns"],
        step["device"],
        step["queue"],
        step["duration_ns"],
    )
    times = "".join(
        f"{duration(time):>10}" for time in (total, phases["enqueue"], phases["wait"] + phases["copy"])
    )
    busy = f"{at_most(device['busy_is_upper_bound'])}{device['busy_ns'] / max(1, total):.0%}"
    return f"{mark + str(step['number']):>6}{times}{busy:>6}{queue['launches']:>10}{queue['max_depth']:>7}  "


def serving_lines(served: Figures) -> Iterator[str]:
    yield (
        f"{counted(served['requests'], 'request')} got {counted(served['answer_tokens'], 'token')}, at "
        f"{served['tok_s']:,.1f} tokens/s, with {served['mean_batch']:.1f} requests in a mean step."
    )
    for name, key in [
        ("Time to the first token", "first_token_ns"),
        ("Time between tokens", "between_tokens_ns"),
    ]:
        if served[key] is not None:
            usual, longest = duration(served[key]), duration(served[f"longest_{key}"])
            yield f"{name}: {usual} as a median, and at most {longest}."
    cached, preempted = (
        counted(served["cached_tokens"], "prompt token"),
        counted(served["preemptions"], "preemption"),
    )
    yield f"The prefix cache saved {cached}. The run had {preempted}."


def request_table(requests: list[Figures]) -> Iterator[str]:
    yield f"{'request':>7}{'prompt':>8}{'cached':>8}{'answer':>8}{'first token':>13}  {'state':<11}text"
    for each in requests[:_MOST_REQUESTS]:
        counts = "".join(f"{each[f'{name}_tokens']:>8,}" for name in ("prompt", "cached", "answer"))
        first = "" if each["first_token_ns"] is None else duration(each["first_token_ns"])
        ending = f"{each['state']:<11}{one_line(each['answer']):.50}".rstrip()
        yield f"{each['sequence']:>7}{counts}{first:>13}  {ending}"
    if len(requests) > _MOST_REQUESTS:
        yield f"  And {len(requests) - _MOST_REQUESTS:,} more. See --json."


def details(title: str, figures: Figures) -> Iterator[str]:
    n, total = figures["steps"], max(1, figures["duration_ns"])
    host, device, queue = figures["host"], figures["device"], figures["queue"]

    def row(name: str, time: float) -> str:
        if len(name := one_line(name)) > _NAME_WIDTH:
            name = "…" + name[1 - _NAME_WIDTH :] if " > " in name else name[: _NAME_WIDTH - 1] + "…"
        return f"  {name:<{_NAME_WIDTH}}{duration(time / n):>10}{time / total:>8.1%}"

    def table(heading: str, times: dict[str, float]) -> list[str]:
        return ["", heading, *(row(name, time) for name, time in islice(times.items(), _MOST_ROWS))]

    mean = f" (mean of {n:,})" if n > 1 else ""
    speed = f", {figures['tok_s']:,.1f} tokens/s" if "tok_s" in figures else ""
    yield from ["", "", f"== {title}{mean}: {duration(total / n)}{speed}"]
    is_summed = sum(host["calls_ns"].values()) > total
    yield from table(
        f"Host time by call{', summed over the threads that launch' if is_summed else ''}", host["calls_ns"]
    )
    for wait in sorted(host["waits"], key=lambda wait: -sum(wait["during_ns"].values()))[:_MOST_WAITS]:
        times = f" ({wait['count'] / n:,.0f} times)" if wait["count"] >= 2 * n else ""
        yield from table(f"What ran during {one_line(wait['call'])}{times}", wait["during_ns"])
    has_streams, has_rates = len(device["streams_busy_ns"]) > 1, "gb_s" in device
    heading = "Device time by kernel" + (", summed over the streams" if has_streams else "")
    yield from ["", f"{heading:<64}{'runs':>7}" + (f"{'GB/s':>9}{'GFLOP/s':>10}" if has_rates else "")]
    for kernel in device["kernels"][:_MOST_ROWS]:
        rates = f"{kernel['gb_s']:>9,.1f}{kernel['gflop_s']:>10,.1f}" if has_rates else ""
        runs = kernel["runs"] / n
        yield f"{row(kernel['name'], kernel['time_ns'])}{runs:>7.{0 if runs >= 1 else 2}f}{rates}"
    if device["busy_is_upper_bound"]:
        least, most = device["least_busy_ns"] / total, device["busy_ns"] / total
        yield f"  These are upper bounds: the device was busy {least:.0%} to {most:.0%} of the time."
        n_with_launch = queue["timed_with_launch"] / n
        yield f"  Each time includes an event, and {n_with_launch:,.0f} their launch, on an empty queue."
    if has_streams:
        yield from table("Busy time by stream", device["streams_busy_ns"])
    yield from table("Device idle time by cause", device["idle_ns"])
    launches = f"{queue['launches'] / n:,.0f} for {queue['operations'] / n:,.0f} operations"
    depth = f"{queue['mean_depth']:,.0f} on average, at most {queue['max_depth']:,}"
    if "depth_when_decode_returned" in queue:
        depth += f", and {queue['depth_when_decode_returned']:,.0f} when decode() returned"
    yield ""
    yield f"Launches     {launches}, at {duration(queue['mean_launch_ns'])} each, with any wait in them"
    mean_delay, max_delay = duration(queue["mean_delay_ns"]), duration(queue["max_delay_ns"])
    yield f"Queue delay  {mean_delay} on average, and at most {max_delay}"
    yield f"Queue depth  {depth}"
