"""A model's shape. The numbers in the comments are SmolLM2-135M's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RopeConfig:
    """RoPE (rotary position embedding) marks a token's position by rotating its queries and keys."""

    theta: float  # a larger one makes the rotations slower, for a longer context
    kind: str = "default"  # how the context was stretched after training: not at all, "linear" or "llama3"
    factor: float = 1.0  # how many times longer that made it
    low_freq_factor: float = 1.0  # llama3 fully stretches the pairs that made fewer turns than this,
    high_freq_factor: float = 4.0  # and leaves alone those that made more than this,
    original_context: int = 0  # in this many tokens


@dataclass(frozen=True)
class Config:
    """The sizes from which the shape of every weight and buffer follows."""

    vocab_size: int  # different tokens, 49,152: the logits are [vocab_size]
    hidden_size: int  # numbers that stand for one token between layers, 576: x is [tokens, hidden_size]
    ffn_size: int  # the width inside a feed-forward block, 1,536: its gate is [tokens, ffn_size]
    n_layers: int  # each is attention and then a feed-forward block, 30
    n_heads: int  # attention's query heads, 9: q is [tokens, n_heads, head_dim]
    n_kv_heads: int  # key and value heads, 3, shared by the query heads: k is [tokens, n_kv_heads, head_dim]
    head_dim: int  # numbers in one head, 64
    norm_eps: float  # added to the mean square in RMSNorm, so that it never divides by zero
    rope: RopeConfig  # gives the tables of angles, each [positions, head_dim / 2]
    tied_embeddings: bool  # the output head reuses the embedding table, [vocab_size, hidden_size]
    attention_bias: bool = False  # attention's matrix products add a bias, [outputs]
    mlp_bias: bool = False  # so do those of the feed-forward block
    qkv_bias: bool = False  # Qwen2: only queries, keys and values have one
    head_norm: bool = False  # Qwen3: each query and key head goes through RMSNorm before RoPE
    window: int | None = None  # past this many tokens the model forgets the oldest, which we do not implement

    @property
    def architecture(self) -> str:
        """As transformers and llama.cpp name it."""
        return "qwen3" if self.head_norm else "qwen2" if self.qkv_bias else "llama"

    def usable_context(self, n_ctx: int) -> int:
        return min(n_ctx, self.window or n_ctx)
