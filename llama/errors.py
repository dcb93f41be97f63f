"""What can go wrong with a model. Each message names the cause and the remedy."""


class CheckpointError(ValueError):
    """The model is unknown, damaged, or not one that this decoder computes correctly."""


class DownloadError(RuntimeError):
    """The model may well exist, but it cannot be fetched now."""


class NonFiniteLogitsError(RuntimeError):
    """The forward pass produced NaN or infinity."""
