"""What can go wrong with a model. Each message names the cause and the remedy."""


class CheckpointError(ValueError):
    """The model is unknown, damaged, or not one that this decoder computes correctly."""


class DownloadError(RuntimeError):
    """The model may well exist, but it cannot be fetched now."""


class NonFiniteLogitsError(RuntimeError):
    """No token can be chosen, since the largest logit is infinite or NaN."""

    def __init__(self) -> None:
        super().__init__(
            "the model's logits are not finite. Its weights may be damaged; "
            "in float16 it may have overflowed, so try bfloat16 or float32."
        )
