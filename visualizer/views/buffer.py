"""The host buffer that the logits are copied into, and whose logits it holds."""

from streamscope.tracing.moment import BufferState
from streamscope.tracing.units import size
from streamscope.visualizer.ink import Line, Picture
from streamscope.visualizer.playback import Playback


def draw(playback: Playback, width: int, height: int) -> Picture:
    if not (moment := playback.moment):
        return Picture(title="Host buffer")
    token = moment.step.number + 1
    lines: dict[BufferState, Line] = {
        BufferState.EMPTY: [("○ EMPTY", "dim"), ("  no logits have arrived yet", "dim")],
        BufferState.STALE: [("○ STALE", "wait"), (f"  still holds token {token - 1}'s logits", "plain")],
        BufferState.IN_FLIGHT: [("◐ IN FLIGHT", "copy"), (f"  token {token}'s logits arriving", "plain")],
        BufferState.READY: [("● READY", "good"), (f"  holds token {token}'s logits", "plain")],
    }
    copy = moment.step.copy
    return Picture([lines[moment.buffer]], "Host buffer", size(copy.bytes) if copy else "")
