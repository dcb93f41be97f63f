"""`torch.compile`. The function runs as it is written, so each of its launches and waits is seen.

Every spelling of it ends in one class of torch's, which still checks the options and wraps modules.
"""

import math
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from streamscope.emulator.gpu import gpu
from streamscope.tracing.records import NOT_FUSED, Note

_NOT_FUSED = f"{NOT_FUSED}, so its launches are overstated. torch.compile would fuse it into fewer launches."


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


def replace_flex_attention(module: Any) -> None:
    """It exists only as compiled code."""
    module.flex_attention_hop = _flex_attention
    module._WARNINGS_SHOWN.add("flex_attention_performance")  # which says that it was not compiled


def _flex_attention(
    query: torch.Tensor, key: Any, value: Any, score_mod: Any, block_mask: Any, scale: float, *_: Any
) -> Any:
    """The script's functions get the indices of all scores at once. The last two results are in base 2."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float)) * scale
    indices = torch.meshgrid([torch.arange(n, device=query.device) for n in scores.shape], indexing="ij")
    scores = score_mod(scores, *indices).masked_fill(~block_mask[-1](*indices), -math.inf)
    output = torch._safe_softmax(scores, -1).to(value.dtype) @ value
    return output, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)
