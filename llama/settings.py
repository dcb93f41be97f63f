"""What a context holds and computes. How it schedules that is in `common/switches.py`."""

from dataclasses import dataclass
from numbers import Integral

_POOLINGS = (None, "mean", "last")


@dataclass(frozen=True)
class Settings:
    n_ctx: int
    n_seq: int = 1
    embeddings: bool = False
    pooling: str | None = None

    def __post_init__(self) -> None:
        for name in ("n_ctx", "n_seq"):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
            object.__setattr__(self, name, int(value))
        if self.pooling not in _POOLINGS:
            raise ValueError(
                f"pooling must be one of {', '.join(map(repr, _POOLINGS))}, not {self.pooling!r}"
            )
        if self.pooling and not self.embeddings:
            raise ValueError("pooling combines embeddings, so it needs embeddings=True")
