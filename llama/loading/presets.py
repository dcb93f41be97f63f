"""Shapes that are built in, so that `--random-weights` and `kernels` need no download for them."""

from dataclasses import replace

from streamscope.common.defaults import DEFAULT_MODEL
from streamscope.llama.config import Config, RopeConfig

_LLAMA_1B = Config(
    vocab_size=128256,
    hidden_size=2048,
    ffn_size=8192,
    n_layers=16,
    n_heads=32,
    n_kv_heads=8,
    head_dim=64,
    norm_eps=1e-5,
    rope=RopeConfig(theta=500000.0, kind="llama3", factor=32.0, original_context=8192),
    tied_embeddings=True,
)

PRESETS = {
    DEFAULT_MODEL: Config(
        vocab_size=49152,
        hidden_size=576,
        ffn_size=1536,
        n_layers=30,
        n_heads=9,
        n_kv_heads=3,
        head_dim=64,
        norm_eps=1e-5,
        rope=RopeConfig(theta=100000.0),
        tied_embeddings=True,
    ),
    "meta-llama/Llama-3.2-1B": _LLAMA_1B,
    "meta-llama/Llama-3.1-8B": replace(
        _LLAMA_1B,
        hidden_size=4096,
        ffn_size=14336,
        n_layers=32,
        head_dim=128,
        rope=replace(_LLAMA_1B.rope, factor=8.0),
        tied_embeddings=False,
    ),
}
