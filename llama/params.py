"""The settings of a `Context`, checked."""

from dataclasses import dataclass
from numbers import Integral

from streamscope.common.switches import Switches


@dataclass(frozen=True)
class ContextParams:
    """What a context holds and computes, and how it schedules that. In llama.cpp: `llama_context_params`."""

    n_ctx: int  # tokens that each sequence can hold
    n_seq: int  # independent sequences, chosen by `seq_id`
    embeddings: bool  # give the final hidden states in place of logits
    pooling: str | None  # "mean" or "last": also give one embedding for each sequence
    switches: Switches

    def __post_init__(self) -> None:
        for name in ("n_ctx", "n_seq"):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
            object.__setattr__(self, name, int(value))
        if self.pooling not in (None, "mean", "last"):
            raise ValueError(f"pooling must be one of None, 'mean', 'last', not {self.pooling!r}")
        if self.pooling and not self.embeddings:
            raise ValueError("pooling combines embeddings, so it needs embeddings=True")
        if self.embeddings and self.switches.sample != "host":
            raise ValueError("a sampler needs logits, so it cannot go with embeddings=True")
