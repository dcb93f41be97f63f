"""`torch.compile`. The function runs as it is written, so each of its launches and waits is seen.

Every spelling of it ends in one class of torch's, which still checks the options and wraps modules.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from streamscope.emulator.gpu import gpu
from streamscope.tracing.records import Note

_NOT_FUSED = "Compiled code ran eagerly. On a GPU, torch.compile would fuse it into fewer launches."


def run_eagerly(eval_frame: Any) -> None:
    plain = eval_frame.OptimizeContext.__call__

    def compiled(context: Any, function: Callable[..., Any]) -> Any:
        # For a module or a class, torch comes back here with its method.
        if context.export or isinstance(function, torch.nn.Module | type) or not callable(function):
            return plain(context, function)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if context.compiler_config is not None and not gpu.is_forked:  # only Inductor has one
                _note_once()
            return function(*args, **kwargs)

        vars(call).update(
            _torchdynamo_orig_callable=function, get_compiler_config=lambda: context.compiler_config
        )
        return call

    eval_frame.OptimizeContext.__call__ = compiled


@cache
def _note_once() -> None:
    gpu.recorder.emit(Note(_NOT_FUSED))
