"""The benchmark's models and workloads: those for a card, and tiny ones that try its own code."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.decoder import NativeDecoder
from tests.support.checkpoints import byte_tokenizer

DTYPE = torch.bfloat16
BLOCK_SIZE = 16


class Size(NamedTuple):
    stepped: ModelConfig  # the model whose steps are timed
    served: ModelConfig  # the model behind the services, which has to be written to disk
    prefix: int  # tokens
    long_prefixes: tuple[int, ...]
    batches: tuple[int, ...]  # requests in a step, the largest last
    callers: int
    answer_tokens: int
    matrix_size: int  # of the product that finds the card's own speed
    seconds: float  # for each figure


_LLAMA_8B = ModelConfig(
    vocab_size=128_256,
    hidden_size=4096,
    mlp_size=14_336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_size=128,
    context_tokens=131_072,
    norm_eps=1e-5,
    rope_theta=500_000.0,
)
_LLAMA_1B = replace(
    _LLAMA_8B, hidden_size=2048, mlp_size=8192, num_layers=16, head_size=64, tied_embeddings=True
)
_TINY = ModelConfig(
    vocab_size=300,
    hidden_size=32,
    mlp_size=48,
    num_layers=2,
    num_heads=2,
    num_kv_heads=1,
    head_size=16,
    context_tokens=1024,
    norm_eps=1e-5,
    rope_theta=10_000.0,
    tied_embeddings=True,
)

FULL = Size(_LLAMA_8B, _LLAMA_1B, 2048, (8192, 32_768), (1, 32, 128), 64, 64, 8192, 0.4)
TINY = Size(_TINY, _TINY, 256, (512,), (1, 2, 4), 4, 8, 64, 0)


class RandomWeights:
    """Makes each tensor on the card when it is read."""

    def __init__(self, config: ModelConfig) -> None:
        self._is_tied = config.tied_embeddings

    def __contains__(self, name: str) -> bool:
        return not (self._is_tied and name == "lm_head.weight")

    def read(self, name: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, dtype=DTYPE, device="cuda")
        return noise.mul_(shape[1] ** -0.5) if len(shape) == 2 else noise.mul_(0.1).add_(1)


class _KeptWeights(RandomWeights):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.tensors: dict[str, Tensor] = {}

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = super().read(name, *shape)
        self.tensors[name] = tensor.cpu()
        return tensor


def write_checkpoint(config: ModelConfig, folder: Path) -> None:
    """Writes a random Llama. Its tensors are those that the native decoder asks for."""
    weights = _KeptWeights(config)
    NativeDecoder(config, weights, TorchBackend(DTYPE, torch.device("cuda", 0)))
    byte_tokenizer().save_pretrained(folder)
    save_file(weights.tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.mlp_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.context_tokens,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": config.tied_embeddings,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(settings))
