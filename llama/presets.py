"""Shapes that are built in, so that `--random-weights` needs no download for them."""

from streamscope.llama.config import Config, RopeConfig

PRESETS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Config(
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
        attention_bias=False,
        mlp_bias=False,
        window=None,
    ),
}
