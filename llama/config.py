"""A model's shape, from its config.json. What we would compute wrongly is refused, never ignored."""

import math
from dataclasses import dataclass
from typing import Any

from streamscope.llama.errors import CheckpointError

_ARCHITECTURES = ("llama", "mistral")
_LARGEST_SIZE = 1 << 24
_LARGEST_HEAD = 256  # the attention kernels hold a whole head in one block


@dataclass(frozen=True)
class RopeConfig:
    theta: float
    kind: str = "default"  # or "linear" or "llama3"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 0


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    ffn_size: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: RopeConfig
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    window: int | None  # past this many tokens the model forgets the oldest, which we do not implement


class _Fields:
    """A JSON object whose values are checked as they are read. Null means the default."""

    def __init__(self, values: object, source: str) -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{source} should be a JSON object, not {values!r}")
        self.values: dict[str, Any] = values
        self.source = source

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {message}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise self.error(f"{key} is missing")
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= _LARGEST_SIZE:
            raise self.error(f"{key} must be a whole number from 1 to {_LARGEST_SIZE}, not {value!r}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if not isinstance(value, bool):
            raise self.error(f"{key} must be true or false, not {value!r}")
        return value


def parse_config(values: dict[str, Any], source: str) -> Config:
    fields = _Fields(values, source)
    _refuse_other_models(fields)
    hidden_size, n_heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    n_kv_heads = fields.size("num_key_value_heads", n_heads)
    if n_heads % n_kv_heads:
        raise fields.error(
            f"num_attention_heads {n_heads} is no multiple of num_key_value_heads {n_kv_heads}"
        )
    if values.get("head_dim") is None and hidden_size % n_heads:
        raise fields.error(f"hidden_size {hidden_size} is no multiple of num_attention_heads {n_heads}")
    head_dim = fields.size("head_dim", hidden_size // n_heads)
    if head_dim % 2 or head_dim > _LARGEST_HEAD:
        raise fields.error(f"head_dim must be even and at most {_LARGEST_HEAD}, not {head_dim}")
    has_window = values.get("model_type") == "mistral" and values.get("sliding_window", 4096) is not None
    return Config(
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden_size,
        ffn_size=fields.size("intermediate_size"),
        n_layers=fields.size("num_hidden_layers"),
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        head_dim=head_dim,
        norm_eps=fields.positive("rms_norm_eps", 1e-6),
        rope=_parse_rope(fields),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        attention_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
        window=fields.size("sliding_window", 4096) if has_window else None,
    )


def _refuse_other_models(fields: _Fields) -> None:
    if quantization := fields.values.get("quantization_config"):
        method = quantization.get("quant_method", "bitsandbytes") if isinstance(quantization, dict) else "?"
        raise fields.error(
            f"the weights are quantized ({method}). Use the model's fp32, fp16 or bf16 original."
        )
    if (model_type := fields.get("model_type")) not in _ARCHITECTURES:
        raise fields.error(f"the architecture {model_type!r} is not supported. Use a Llama or Mistral model.")
    if (activation := fields.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise fields.error(f"hidden_act {activation!r} is not supported: only silu is")


def _parse_rope(fields: _Fields) -> RopeConfig:
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
    key = "rope_scaling" if fields.values.get("rope_scaling") else "rope_parameters"
    rope = _Fields(fields.get(key, {}), f"{fields.source}, {key}")
    theta = rope.positive("rope_theta", fields.positive("rope_theta", 10000.0))
    if rope.get("partial_rotary_factor", fields.get("partial_rotary_factor", 1)) != 1:
        raise fields.error("partial_rotary_factor is not supported: RoPE must cover the whole head")
    match kind := rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return RopeConfig(theta)
        case "linear":
            return RopeConfig(theta, kind, rope.positive("factor"))
        case "llama3":
            low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
            if high <= low:
                raise rope.error("high_freq_factor must be larger than low_freq_factor")
            original_context = rope.size("original_max_position_embeddings")
            return RopeConfig(theta, kind, rope.positive("factor"), low, high, original_context)
    raise rope.error(f"the RoPE type {kind!r} is not supported: only default, linear and llama3 are")


def parse_stop_ids(*configs: dict[str, Any]) -> frozenset[int]:
    """Every `eos_token_id` of config.json and generation_config.json. Each has one, or a list."""
    ids: list[Any] = []
    for config in configs:
        value = config.get("eos_token_id")
        ids += value if isinstance(value, list) else [] if value is None else [value]
    if any(type(each) is not int for each in ids):
        raise CheckpointError(f"eos_token_id must be a whole number or a list of them, not {ids!r}")
    return frozenset(ids)
