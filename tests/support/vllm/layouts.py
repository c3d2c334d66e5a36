"""Tiny random models whose layers vLLM divides into several cache groups."""

from tests.support.checkpoints import make_tiny
from tests.support.vllm.variants import VARIANTS

_WINDOWS = {"sliding_window": 80, "max_position_embeddings": 1024, "tie_word_embeddings": False}
_LAYERS = ["sliding_attention", "sliding_attention", "full_attention"]
_GEMMA4 = _WINDOWS | {"enable_moe_block": False, "num_experts": None, "num_kv_shared_layers": 0}


def _gemma(family, **config):
    return lambda folder: make_tiny(folder, family, **config)


# Name: the block size on which hits land, a pool that chats soon fill, and what writes the model.
# vLLM gives a larger block to a group with less KV for each token, so that all take equal memory.
LAYOUTS = {
    "windows": (
        16,
        200,
        _gemma("gemma3_text", **_WINDOWS, num_hidden_layers=3, layer_types=_LAYERS),
    ),
    "full-64": (64, 100, _gemma("gemma4_text", **_GEMMA4, head_dim=128, global_head_dim=32)),
    "windows-32": (32, 200, _gemma("gemma4_text", **_GEMMA4, head_dim=32, global_head_dim=64)),
    "mamba": (16, 160, VARIANTS["mamba"][0]),
}
