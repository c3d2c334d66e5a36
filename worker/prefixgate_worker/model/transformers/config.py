"""Reads config.json through transformers, and refuses what it shows before any weight is read."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
)

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate_worker.model.transformers.errors import BYPASSES, Unservable
from prefixgate_worker.model.transformers.mixers import has_mixers

_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_RECURRENT_LAYER_TYPES = {"linear_attention", "conv"}
_LAYER_TYPES = {
    *("full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"),
    *("hybrid", "hybrid_sliding", *_RECURRENT_LAYER_TYPES),
}
_STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "proportional"}
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_UNSTATED_CONTEXT = 131_072  # A pure Mamba has no positions, and states no limit.


def read_config(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Returns the model's class and its config. A checkpoint's own code is never run."""
    family = checkpoint.read_json("config.json").get("model_type")
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        raise Unservable(
            f"transformers {transformers.__version__} does not know it, "
            "and code that comes with a checkpoint is never run"
        )
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    kind = _model_class(config)
    quantization = getattr(config, "quantization_config", None)
    if quantization and (method := quantization.get("quant_method")) != "mxfp4":
        raise Unservable(f"quantised checkpoints ({method or quantization}) are not supported")
    text = config.get_text_config()
    if _needs_timm(config):
        kind = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), kind)
    if kind.config_class is type(text):
        config = text  # The class is the text model of a multimodal checkpoint.
    vars(config).pop("quantization_config", None)  # The weights are widened as they are read.
    for each in (config, text):  # Checkpoints keep what their training asked for.
        each.update({name: False for name in _OUTPUTS if getattr(each, name, False)})
        each.return_dict = True
    _check_layers(text)
    module = inspect.getmodule(kind)
    if not (config.sub_configs or hasattr(module, "ALL_ATTENTION_FUNCTIONS") or has_mixers(module)):
        raise Unservable(BYPASSES)
    _check_rotations(text)
    return kind, config


def context_tokens(config: Any) -> int:
    text = config.get_text_config()
    stated = next(filter(None, (getattr(text, key, None) for key in _CONTEXT_KEYS)), None)
    kinds = _layer_types(text)
    if stated is None and kinds & _RECURRENT_LAYER_TYPES and "full_attention" not in kinds:
        return _UNSTATED_CONTEXT
    if not isinstance(stated, int) or stated < 1:
        raise Unservable(f"config.json has no positive {_CONTEXT_KEYS[0]}")
    # Publishers tell users to add YaRN to config.json, and to leave the stated length as it is.
    stretched = [
        int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1))
        if rope.get("rope_type") == "yarn"
        else stated
        for rope in _rotations(text)
    ]
    return max(stated, min(stretched, default=0))


def media_ids(checkpoint: Checkpoint) -> range:
    """Gemma 3n's tokens for images and sound, whose embeddings lie outside its text model."""
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if not _needs_timm(config):
        return range(0)
    end = config.get_text_config().vocab_size
    return range(getattr(config.vision_config, "vocab_offset", end), end)


def describe(checkpoint: Checkpoint) -> str:
    """For the fingerprint: all of config.json but where and by what it was saved."""
    raw = checkpoint.read_json("config.json")
    raw.pop("transformers_version", None)
    raw.pop("_name_or_path", None)
    return json.dumps(raw, sort_keys=True)


def _model_class(config: Any) -> Any:
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    kinds = [each[type(config)] for each in mappings if type(config) in each]
    if not kinds or config.is_encoder_decoder:
        raise Unservable("it is not a decoder-only language model")
    if config.model_type == "paligemma":  # Only its processor, which we do not run, says so.
        raise Unservable("its prompts attend in both directions, so no prefix can be reused")
    named = config.architectures or [kinds[0].__name__]
    # The class that saved the weights is the one that knows their names.
    kind = next((each for each in kinds if each.__name__ in named), None)
    if kind is None and not any(name.endswith(_GENERATIVE) for name in named):
        raise Unservable(f"{', '.join(named)} does not generate text")
    return kind or kinds[0]


def _needs_timm(config: Any) -> bool:
    """Gemma 3n's vision tower cannot even be built without that package."""
    return hasattr(getattr(config, "vision_config", None), "architecture")


def _layer_types(text: Any) -> set[str]:
    return set(getattr(text, "layer_types", None) or ())


def _check_layers(text: Any) -> None:
    if getattr(text, "is_causal", None) is False:
        raise Unservable("with is_causal false, no prefix can be reused")
    if others := _layer_types(text) - _LAYER_TYPES:
        raise Unservable(f"its {' and '.join(sorted(others))} layers are of an unknown kind")


def _check_rotations(text: Any) -> None:
    for rope in _rotations(text):
        name = rope.get("rope_type", "default")
        if name == "dynamic" and rope.get("alpha"):  # Hunyuan's name for a fixed, larger base.
            continue
        if name in ("dynamic", "longrope"):
            raise Unservable(
                f"the rotations of RoPE type {name} depend on a request's total length, "
                "so equal prefixes would not have equal KV"
            )
        if name not in _STATIC_ROPE_TYPES:
            raise Unservable(f"RoPE type {name} is unknown")


def _rotations(text: Any) -> Iterator[dict[str, Any]]:
    """One set of parameters, or one for each type of layer."""
    for layer in text.per_layer_config if text.is_heterogeneous else [text]:
        parameters = getattr(layer, "rope_parameters", None) or {}
        nested = [each for each in parameters.values() if isinstance(each, dict)]
        yield from nested or [parameters]
