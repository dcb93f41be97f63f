"""Tokens or steps as text: a row for each, and their mean in detail."""

from collections.abc import Iterable, Iterator
from itertools import islice

from streamscope.analysis.intervals import at_most
from streamscope.analysis.overall import Figures
from streamscope.common.text import one_line
from streamscope.common.units import duration

_NAME_WIDTH = 44


def table_heading(word: str) -> str:
    return f"{word:>6}{'time':>10}{'enqueue':>10}{'wait':>10}{'busy':>6}{'launches':>10}{'depth':>7}  "


def table_row(step: Figures, mark: str = "") -> str:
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


def details(title: str, figures: Figures, most_rows: int | None = None) -> Iterator[str]:
    n, total = figures["steps"], max(1, figures["duration_ns"])
    host, device, queue = figures["host"], figures["device"], figures["queue"]
    has_tokens = "tok_s" in figures

    def row(name: str, time: float) -> str:
        if len(name := one_line(name)) > _NAME_WIDTH and not has_tokens:
            name = "…" + name[1 - _NAME_WIDTH :] if " > " in name else name[: _NAME_WIDTH - 1] + "…"
        return f"  {name:<{_NAME_WIDTH}}{duration(time / n):>10}{time / total:>8.1%}"

    def table(heading: str, times: Iterable[tuple[str, float]]) -> list[str]:
        return ["", heading, *(row(name, time) for name, time in islice(times, most_rows))]

    mean = f" (mean of {n:,})" if n > 1 else ""
    speed = f", {figures['tok_s']:,.1f} tokens/s" if has_tokens else ""
    yield from ["", "", f"== {title}{mean}: {duration(total / n)}{speed}"]
    yield from table(
        "Host time by call" + ", summed over the threads that launch" * (not has_tokens),
        host["calls_ns"].items(),
    )
    for wait in host["waits"] if has_tokens else []:  # a profile's report has them at its top
        times = f" ({wait['count'] / n:,.0f} times)" if wait["count"] >= 2 * n else ""
        yield from table(f"What ran during {wait['call']}{times}", wait["during_ns"].items())
    has_streams = len(device["streams_busy_ns"]) > 1
    heading = "Device time by kernel" + (", summed over the streams" if has_streams else "")
    yield from ["", f"{heading:<64}{'runs':>7}" + f"{'GB/s':>9}{'GFLOP/s':>10}" * has_tokens]
    for kernel in device["kernels"][:most_rows]:
        rates = f"{kernel['gb_s']:>9,.1f}{kernel['gflop_s']:>10,.1f}" if has_tokens else ""
        runs = kernel["runs"] / n
        decimals = 0 if runs >= 1 or has_tokens else 2
        yield f"{row(kernel['name'], kernel['time_ns'])}{runs:>7.{decimals}f}{rates}"
    if device["busy_is_upper_bound"]:
        least, most = device["least_busy_ns"] / total, device["busy_ns"] / total
        yield f"  These are upper bounds: the device was busy {least:.0%} to {most:.0%} of the time."
        n_with_launch = queue["timed_with_launch"] / n
        yield f"  Each time includes an event, and {n_with_launch:,.0f} their launch, on an empty queue."
    if has_streams:
        yield from table("Busy time by stream", device["streams_busy_ns"].items())
    yield from table("Device idle time by cause", device["idle_ns"].items())
    launches = f"{queue['launches'] / n:,.0f} for {queue['operations'] / n:,.0f} operations"
    mean_delay, max_delay = duration(queue["mean_delay_ns"]), duration(queue["max_delay_ns"])
    depth = f"{queue['mean_depth']:,.0f} on average, at most {queue['max_depth']:,}"
    if has_tokens:
        depth += f", and {queue['depth_when_decode_returned']:,.0f} when decode() returned"
    else:
        depth += ", with those that run or have no launch"
    yield ""
    yield (
        f"Launches     {launches}, at {duration(queue['mean_launch_ns'])} each"
        + ", with any wait in them" * (not has_tokens)
    )
    yield f"Queue delay  {mean_delay} on average, and at most {max_delay}"
    yield f"Queue depth  {depth}"
