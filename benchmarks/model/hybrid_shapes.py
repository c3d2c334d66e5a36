"""Checkpoints of random bfloat16 weights, in the shapes of two published hybrids."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import byte_tokenizer


def _layer_types(count: int, full: range | tuple[int, ...]) -> list[str]:
    return ["full_attention" if i in full else "linear_attention" for i in range(count)]


_COMMON = {"tie_word_embeddings": True, "max_position_embeddings": 32_768}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
SHAPES = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": _layer_types(24, range(3, 24, 4)),
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    "granite-4-h-350m": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_hidden_layers": 32,
        "layer_types": _layer_types(32, (10, 13, 17, 27)),
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "mamba_n_heads": 48,
        "mamba_d_head": 32,
        "mamba_d_state": 128,
        "mamba_n_groups": 1,
        "mamba_d_conv": 4,
    },
}


def make_shaped(folder: Path, name: str) -> Path:
    """Writes the checkpoint to a folder of that name in `folder`, unless it is there already."""
    if not ((target := folder / name) / "tokenizer.json").exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(**_COMMON | _TOKENS | SHAPES[name])
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(target)
        byte_tokenizer().save_pretrained(target)
    return target
