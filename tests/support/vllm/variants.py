"""Tiny random models that vLLM serves, one for each way in which it keeps or fills its KV.

Each has blocks of 16 tokens, a context of 4,096, and the tokenizer with one token for each byte.
"""

import json

import pytest

from tests.support.checkpoints import make_checkpoint, make_tiny
from tests.support.vllm.real import Vllm
from tests.support.vllm.releases import NEWEST, RELEASES

# Parameters for a test or a fixture. CI runs only the newest release.
EACH_RELEASE = [
    pytest.param(r, marks=pytest.mark.slow if r == NEWEST else pytest.mark.long) for r in RELEASES
]

WINDOW = 40
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def _windows(folder):
    """With tied embeddings it would only repeat its last token, whatever the KV."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    layers |= {"tie_word_embeddings": False}
    return make_tiny(
        folder, "gemma3_text", max_position_embeddings=4096, sliding_window=WINDOW, **layers
    )


def _mamba(folder):
    """The state is small enough for a block of 16 tokens, so vLLM keeps that block size."""
    return make_tiny(
        folder,
        "granitemoehybrid",
        max_position_embeddings=4096,
        num_hidden_layers=2,
        layer_types=["mamba", "attention"],
        num_local_experts=0,
        num_experts_per_tok=0,
        mamba_expand=1,
        mamba_n_heads=4,
        mamba_d_head=16,
        mamba_d_state=8,
        mamba_chunk_size=16,
    )


# Name: what writes the checkpoint, and vLLM's flags.
VARIANTS = {
    "plain": (make_checkpoint, []),
    "two-ranks": (make_checkpoint, ["--tensor-parallel-size", "2"]),
    "windows": (_windows, []),
    "mamba": (_mamba, []),
    "ngram": (make_checkpoint, ["--speculative-config", json.dumps(_NGRAM)]),
}


def tiny_vllm(variant, folder, *flags, **options):
    """Writes the variant's checkpoint to `folder`, and returns a `Vllm` that is not yet started."""
    make, own_flags = VARIANTS[variant]
    if not (folder / "config.json").exists():
        make(folder)
    return Vllm(folder, *own_flags, *flags, **options)
