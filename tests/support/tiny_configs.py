"""Shrinks any family's default config, keeping each kind of layer that it has."""

import dataclasses

from transformers import CONFIG_MAPPING, PreTrainedConfig

LAYERS, WINDOW, VOCAB = 4, 12, 259

# A value, and the names that families have for it.
_SIZES = [
    (VOCAB, "vocab_size unpadded_vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim"),
    (48, "intermediate_size n_inner ffn_dim dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size"),
    (48, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    (24, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size"),
    (24, "expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads"),
    (4, "decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads"),
    (16, "head_dim kv_channels swa_head_dim hidden_size_per_layer_input"),
    (8, "rotary_dim laurel_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts zero_expert_num"),
    (1, "n_group topk_group first_k_dense_replace"),
    (256, "max_position_embeddings n_positions max_target_positions max_seq_len"),
    (WINDOW, "sliding_window"),
    (0, "pad_token_id bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (True, "is_decoder use_sliding_window"),
    (2, "max_window_layers"),
    (8, "mamba_n_heads mamba_num_heads"),
    (16, "mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size"),
    (16, "linear_key_head_dim linear_head_dim"),
    (24, "linear_value_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (32, "mamba_chunk_size"),
]
_SHRUNK = {name: value for value, names in _SIZES for name in names.split()}
# Latent attention has as many KV heads as heads, and values narrower than its keys.
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "head_dim": 8,
}
# What the names above do not settle. It also turns on what published models have, and the
# family's defaults lack.
_HYBRID = ["linear_attention", "hybrid"] * 2
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_SHARED_KV = {"num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [3, 3, 2]}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# For exact answers: torch's GELU takes up to 32 values at once, and rounds the rest differently.
_WHOLE_VECTORS = {"intermediate_size": 96}
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 101},
    "cohere_compass_text": {
        **_ALTERNATING,
        "rope_parameters": {"sliding_attention": _ROPE, "full_attention": None},
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 1}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "codebook_size": 16},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma2": _WHOLE_VECTORS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12},
    "gemma3_text": _WHOLE_VECTORS,
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _SHARED_KV | {"enable_moe_block": True, "global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "position_embedding_type": "rope",
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"attention_chunk_size": 20, "floor_scale": 50},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 32},
    "nemotron_h": {"n_groups": 2, "chunk_size": 32},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": _HYBRID},
    "zamba2": {"layers_block_type": _HYBRID, "chunk_size": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family, **overrides):
    kind = CONFIG_MAPPING[family]
    settings = _settings(kind, _default(kind))
    if family.endswith("_assistant"):
        settings["text_config"] = tiny_config(
            family.replace("assistant", "text"),
            hidden_size_per_layer_input=0,
            vocab_size_per_layer_input=0,
            enable_moe_block=False,
            num_kv_shared_layers=LAYERS,
        )
    return kind(**settings | overrides)


def _default(kind):
    try:
        return kind()
    except Exception:  # Some cannot be made without arguments.
        return None


def _settings(kind, default):
    names = {field.name for field in dataclasses.fields(kind)}
    shrunk = _SHRUNK | (_LATENT if "kv_lora_rank" in names else {})
    settings = {name: value for name, value in shrunk.items() if name in names}
    kinds = sorted(set(getattr(default, "layer_types", None) or ()), reverse=True)
    if "layer_types" in names and len(kinds) > 1:
        settings["layer_types"] = (kinds * LAYERS)[:LAYERS]
    for name in kind.sub_configs.keys() - _OWN.get(kind.model_type, {}).keys():
        if isinstance(part := getattr(default, name, None), PreTrainedConfig):
            named = {"model_type": part.model_type} if part.model_type in CONFIG_MAPPING else {}
            settings[name] = named | _settings(type(part), part)
    return settings | _OWN.get(kind.model_type, {})
