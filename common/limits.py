"""Input past these limits is refused before it is read whole. Each is far above any real use."""

from streamscope.common.units import size

LARGEST_MODEL_TEXT = 256 << 20  # a config, a template or a tokenizer
LARGEST_ANSWER = 1 << 20  # a learner's file
LARGEST_SCRIPT = 16 << 20
_PROMPT_BYTES, _PROMPT_BYTES_PER_TOKEN = 1 << 20, 16


def largest_prompt(n_ctx: int) -> int:
    """In bytes. Tokenizing takes over a hundred times as much memory as the text."""
    return max(_PROMPT_BYTES, _PROMPT_BYTES_PER_TOKEN * n_ctx)


def check_prompt_size(n_bytes: int, n_ctx: int) -> None:
    if n_bytes > (limit := largest_prompt(n_ctx)):
        raise ValueError(
            f"the prompt is over {size(limit)}, the limit for a context of {n_ctx} tokens: shorten it, "
            "or raise --context"
        )
