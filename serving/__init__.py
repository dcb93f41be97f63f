"""Many requests at once, on the same Llama. Read `loops.py`, `scheduler.py` and `blocks.py` first."""

from typing import TYPE_CHECKING, Any

from streamscope.serving.request import Request

if TYPE_CHECKING:
    from streamscope.serving.engine import Engine

__all__ = ["Engine", "Request"]


def __getattr__(name: str) -> Any:
    """The scheduler and the blocks are plain Python. Only the engine needs torch and Triton."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from streamscope.serving.engine import Engine

    return Engine
