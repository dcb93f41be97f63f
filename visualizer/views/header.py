"""What is running, where, how fast, and how much it is slowed for the eye."""

from streamscope.tracing.recording import NEVER
from streamscope.visualizer.ink import Line, Picture, spread, width_of
from streamscope.visualizer.playback import Playback

_TOKENS_AVERAGED = 8


def draw(playback: Playback, width: int, height: int) -> Picture:
    info = playback.recording.info
    left: Line = [(" streamscope", "brand")]
    right: Line = [
        *_speed(playback, with_bandwidth=width >= 110),
        ("  ", "plain"),
        (_state(playback), "badge"),
    ]
    if info:
        device: Line = [("  " + info.device_description, "plain")]
        model: Line = [("  " + info.model.rstrip("/").rpartition("/")[2], "strong")]
        details: Line = [(f"  {info.dtype}  {playback.recording.switches.get('launch')} launch", "dim")]
        options = ([*model, *device, *details], [*model, *device], device)
        left += next((each for each in options if width_of(left + each + right) < width), device)
    return Picture([spread(left, right, width)])


def _state(playback: Playback) -> str:
    if playback.recording.failure:
        return " FAILED "
    if not playback.recording.decodes:
        return " STARTING "
    if playback.is_paused or playback.is_at_end:
        return " PAUSED " if playback.is_paused else " DONE "
    slowdown = 1 if playback.is_real_time else round(1 / playback.rate)
    return " LIVE in real time " if slowdown == 1 else f" LIVE at 1/{float(f'{slowdown:.2g}'):,.0f} "


def _speed(playback: Playback, *, with_bandwidth: bool) -> Line:
    """Over the last few tokens that the playhead has passed, without the prompt or any hold."""
    made = playback.recording.n_tokens_at(playback.time)
    steps = [playback.step(number) for number in range(max(1, made - _TOKENS_AVERAGED), made)]
    steps = [step for step in steps if step.end != NEVER]
    if not steps:
        return []
    nanoseconds = sum(step.end - step.begin for step in steps)
    rate = len(steps) * 1e9 / nanoseconds
    line: Line = [(f"{rate:.{0 if rate >= 10 else 2}f}", "strong"), (" tok/s", "dim")]
    if with_bandwidth:
        line += [(f"  {sum(step.bytes for step in steps) / nanoseconds:.1f}", "strong"), (" GB/s", "dim")]
    return line
