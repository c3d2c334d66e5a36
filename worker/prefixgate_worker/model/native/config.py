"""Reads a checkpoint's config.json, and says whether the native decoder can serve it."""

import math
from dataclasses import dataclass, field
from typing import Any

from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model.layers import AttentionLayer, Heads

_COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# What each family means by a key that config.json leaves out. Asking `transformers` would add
# seconds to every start.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}


class NotNative(Exception):
    """The checkpoint may be sound, but this decoder would compute it wrongly."""


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context_tokens: int


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    context_tokens: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None = None
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = field(default=(), repr=False)  # by layer, if any has one

    @property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.num_kv_heads, self.head_size)

    def attention_layers(self) -> list[AttentionLayer]:
        windows = self.windows or (None,) * self.num_layers
        return [AttentionLayer.plain(i, self.heads, window) for i, window in enumerate(windows)]

    def describe(self) -> str:
        """Part of the fingerprint, which must not change in an upgrade that changes no answer."""
        return f"{self}{self.windows or ''}"


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = _family(raw)
    raw = _COMMON_DEFAULTS | _FAMILY_DEFAULTS[family] | raw
    _refuse_unsupported(raw)
    hidden_size, num_heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
    rope = _rope_parameters(raw)
    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    config = ModelConfig(
        vocab_size=_count(raw, "vocab_size"),
        hidden_size=hidden_size,
        mlp_size=_count(raw, "intermediate_size"),
        num_layers=_count(raw, "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=_count(raw, "num_key_value_heads", default=num_heads),
        head_size=_count(raw, "head_dim", default=hidden_size // num_heads),
        context_tokens=_count(raw, "max_position_embeddings"),
        norm_eps=_number(raw, "rms_norm_eps"),
        rope_theta=_number(rope, "rope_theta"),
        rope_scaling=_rope_scaling(rope),
        tied_embeddings=bool(raw.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        qk_norm=family == "qwen3",
        windows=_windows(family, raw),
    )
    if config.num_heads % config.num_kv_heads:
        raise ConfigError("config.json: num_key_value_heads must divide num_attention_heads")
    if config.head_size % 2:
        raise ConfigError("config.json: head_dim must be even")
    return config


def _family(raw: dict[str, Any]) -> str:
    family = str(raw.get("model_type"))
    architectures = raw.get("architectures") or []
    expected = f"{family.capitalize()}ForCausalLM"
    if family not in _FAMILY_DEFAULTS or (architectures and expected not in architectures):
        raise NotNative(
            f"model type {family} with architectures {architectures} is not supported; "
            f"the causal language models of {', '.join(_FAMILY_DEFAULTS)} are"
        )
    return family


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if raw.get("quantization_config"):
        raise NotNative("quantised checkpoints are not supported")
    if raw["hidden_act"] not in ("silu", "swish"):
        raise NotNative(f"activation {raw['hidden_act']} is not supported; silu is")
    if raw.get("is_causal") is False:
        raise NotNative("models with is_causal false are not supported")


def _rope_parameters(raw: dict[str, Any]) -> dict[str, Any]:
    """Joins the top-level keys of transformers 4 and the nested ones of transformers 5."""
    nested = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(isinstance(v, dict) for v in nested.values()):
        raise NotNative(f"RoPE parameters {nested} are not supported")
    rope = {
        "rope_theta": raw["rope_theta"],
        "rope_type": nested.get("type", "default"),
        "partial_rotary_factor": raw.get("partial_rotary_factor"),
        "original_max_position_embeddings": raw["max_position_embeddings"],
    } | nested
    if rope["partial_rotary_factor"] not in (None, 1):
        raise NotNative("a partial_rotary_factor other than 1 is not supported")
    return rope


def _rope_scaling(rope: dict[str, Any]) -> Llama3Scaling | None:
    match rope["rope_type"]:
        case "default":
            return None
        case "llama3":
            scaling = Llama3Scaling(
                _number(rope, "factor"),
                _number(rope, "low_freq_factor"),
                _number(rope, "high_freq_factor"),
                _count(rope, "original_max_position_embeddings"),
            )
            if scaling.high_freq_factor <= scaling.low_freq_factor:
                raise ConfigError("config.json: high_freq_factor must exceed low_freq_factor")
            return scaling
        case name:
            raise NotNative(f"RoPE type {name} is not supported; default and llama3 are")


def _windows(family: str, raw: dict[str, Any]) -> tuple[int | None, ...]:
    if family == "llama" or raw["sliding_window"] is None:
        return ()
    layers = range(_count(raw, "num_hidden_layers"))
    if family == "mistral":
        if raw.get("layer_types"):  # transformers takes such a checkpoint for another family.
            raise NotNative("a Mistral with layer_types is not supported")
        sliding = [True for _ in layers]
    elif not raw.get("use_sliding_window"):
        return ()
    elif kinds := raw.get("layer_types"):
        if len(kinds) != len(layers):
            raise ConfigError("config.json: layer_types must have an entry for each layer")
        sliding = [kind == "sliding_attention" for kind in kinds]
    else:
        sliding = [index >= (raw["max_window_layers"] or 0) for index in layers]
    window = _count(raw, "sliding_window")
    if not any(sliding) or window >= _count(raw, "max_position_embeddings"):
        return ()
    return tuple(window if each else None for each in sliding)


def _count(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if type(value) is not int or value < 1:
        raise ConfigError(f"config.json: {key} must be a positive integer, not {value!r}")
    return value


def _number(raw: dict[str, Any], key: str) -> float:
    value = raw.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)
