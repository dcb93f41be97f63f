"""A context's options, checked and with every `auto` decided."""

from dataclasses import dataclass, replace

from streamscope.llama.model import Model

_CHOICES = {"pooling": (None, "mean", "last"), "launch": ("auto", "eager", "graph")}


@dataclass(frozen=True)
class Settings:
    n_ctx: int
    n_ubatch: int
    n_seq: int
    embeddings: bool
    pooling: str | None
    launch: str

    def __post_init__(self) -> None:
        for name in ("n_ctx", "n_ubatch", "n_seq"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        if self.pooling and not self.embeddings:
            raise ValueError("pooling combines embeddings, so it needs embeddings=True")

    def resolved(self, model: Model) -> "Settings":
        n_ctx = min(self.n_ctx, model.config.window or self.n_ctx)
        automatic_launch = "graph" if model.device.prefers_graphs else "eager"
        return replace(
            self,
            n_ctx=n_ctx,
            n_ubatch=min(self.n_ubatch, n_ctx),
            launch=automatic_launch if self.launch == "auto" else self.launch,
        )
