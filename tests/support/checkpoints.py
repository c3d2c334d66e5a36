"""Tiny random checkpoints of any family, made without a download."""

import copy
import re
from functools import partial
from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE, GPT2 = "ibm-granite/granite-4.0-350m", "openai-community/gpt2"

BOS, IM_START, IM_END = "<|bos|>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_SHAPE = {
    "vocab_size": 259,  # the three special tokens, then the 256 bytes
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # short, so that short prompts feel the scaling
}
# Family: its model type, and how it differs from _SHAPE.
_FAMILIES = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "smollm2": (
        "llama",
        {"tie_word_embeddings": True, "hidden_size": 96, "num_attention_heads": 6},
    ),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
FAMILIES = tuple(_FAMILIES)  # those of the native decoder
# Model types for `make_tiny`. The first two are multimodal.
CURRENT_FAMILIES = (
    *("gemma3", "gemma4", "gemma2", "gpt_oss", "qwen3_moe"),
    *("phi3", "granite", "smollm3", "gpt2", "mistral"),
)
_MAX_PARAMETERS = 50_000_000
# These do not shrink by rule. Their default config.json is refused before any weight is looked for.
_CONFIG_ALONE = ("dots3_note", "musicgen")


def make_checkpoint(
    folder: Path, family: str = "llama", *, seed: int = 0, sharded: bool = False, **config_overrides
) -> Path:
    """Writes a model and its tokenizer to `folder`, and returns `folder`.

    The weights are bfloat16, as published ones are, unless `dtype` is among the overrides. The
    tokenizer gives one token per byte, and adds no BOS by itself.
    """
    from transformers import AutoConfig

    model_type, differences = _FAMILIES[family]
    settings = copy.deepcopy(_SHAPE | differences | config_overrides)
    dtype = settings.pop("dtype", "bfloat16")
    config = AutoConfig.for_model(model_type, **settings)
    return save_random(folder, config, seed=seed, sharded=sharded, dtype=dtype)


def make_tiny(folder: Path, model_type: str, context_tokens=None, **overrides) -> Path:
    """The same for any family that transformers has."""
    from tests.support.tiny_configs import tiny_config

    if model_type.startswith(_CONFIG_ALONE):
        from transformers import AutoConfig

        AutoConfig.for_model(model_type).save_pretrained(folder)
        return folder
    config = tiny_config(model_type, **overrides)
    if context_tokens:
        config.get_text_config().max_position_embeddings = context_tokens
    if model_type == "gemma3n":
        return _save_without_towers(folder, config)
    return save_random(folder, config)


def _make_hybrid(model_type, dense, folder, **overrides):
    return make_tiny(folder, model_type, **{"max_position_embeddings": 8192} | dense | overrides)


_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
# Each makes a dense model with one kind of recurrent layer beside attention, whose answers are
# exact: (folder, **config_overrides) -> folder.
HYBRIDS = {
    "gated_delta": partial(_make_hybrid, "qwen3_5_text", {}),
    "kimi_delta": partial(_make_hybrid, "kimi_linear", {"mlp_layer_types": ["dense"] * 4}),
    "mamba2": partial(_make_hybrid, "granitemoehybrid", _NO_EXPERTS),
    "mamba1": partial(_make_hybrid, "jamba", {"num_experts": 1, "num_experts_per_tok": 1}),
    "conv": partial(_make_hybrid, "lfm2", {}),
}


def _save_without_towers(folder, config):
    """For a family whose vision tower needs timm. The names are those of the whole model."""
    from safetensors.torch import load_file, save_file

    path = save_random(folder, config.text_config) / "model.safetensors"
    prefix = re.compile(r"^model\.(language_model\.)?")
    tensors = {
        prefix.sub("model.language_model.", k): v.clone() for k, v in load_file(path).items()
    }
    save_file(tensors, path, {"format": "pt"})
    config.save_pretrained(folder)
    return folder


def save_random(folder, config, *, seed=0, sharded=False, dtype="bfloat16"):
    import torch
    import transformers as t

    is_multimodal = type(config) in t.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = t.AutoModelForImageTextToText if is_multimodal else t.AutoModelForCausalLM
    with torch.device("meta"):
        if (size := kind.from_config(copy.deepcopy(config)).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it has {size:,} parameters")
    model, generator = kind.from_config(config), torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = _scaled(name, torch.randn(parameter.shape, generator=generator))
        is_scale = parameter.dim() == 1 and len(parameter.unique()) == 1 and parameter.all()
        parameter.data.copy_(noise * parameter if is_scale else noise)
        if name.endswith("A_log"):
            parameter.data.copy_(_slow_rates(parameter.shape, generator))
    for table in model.modules():  # As training leaves it: no model should answer with padding.
        if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
            table.weight.data[table.padding_idx] = 0
    model.to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="50KB" if sharded else "5GB")
    byte_tokenizer().save_pretrained(folder)
    return folder


def _scaled(name, noise):
    """With the usual small weights attention is a plain average, and wrong KV goes unnoticed."""
    if name.endswith("bias"):
        return 0.3 * noise
    if noise.dim() < 2 or "norm" in name.replace("norm_attn_norm", ""):  # as DBRX calls a layer
        return 1 + 0.2 * noise
    gain = 2.0 if any(part in name for part in ("embed", "lm_head")) else 1.5
    return gain * noise / noise.shape[1] ** 0.5


def _slow_rates(shape, generator):
    """The logarithms of decay rates by which a state lasts from ten to thousands of tokens."""
    import torch

    rates = torch.linspace(-8, -2, shape.numel())
    return rates[torch.randperm(len(rates), generator=generator)].view(shape)


def byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = [BOS, IM_START, IM_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, IM_START, IM_END])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=BOS,
        eos_token=IM_END,
        pad_token=IM_END,
        unk_token=BOS,
        chat_template=CHAT_TEMPLATE,
    )
