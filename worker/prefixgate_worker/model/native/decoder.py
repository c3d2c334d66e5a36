"""The Llama family's forward pass: Llama, SmolLM2, Mistral, Qwen2 and Qwen3.

This is the code that runs on every device. Only its operations come from the backend.
"""

import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.layers import AttentionLayer
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.parameters import Parameters
from prefixgate_worker.model.native.rope import Rope
from prefixgate_worker.model.operations import Attention, Backend, Recurrence
from prefixgate_worker.model.weights import Weights


class NativeDecoder:
    joins_chunks = is_static = True
    refused_ids = ()
    state_floats = 0

    def __init__(self, config: ModelConfig, weights: Weights, backend: Backend) -> None:
        self.layers = config.attention_layers()
        self.context_tokens = config.context_tokens
        self.vocab_size = config.vocab_size

        load = Parameters(config, weights, backend)
        table = load.embedding("model.embed_tokens")
        if config.tied_embeddings and "lm_head.weight" not in weights:
            self._embed, self._head = backend.tied(table, None)
        else:
            self._embed = lambda token_ids: F.embedding(token_ids, table).to(backend.dtype)
            self._head = load.linear({"lm_head": config.vocab_size}, config.hidden_size, False)
        self._rope = Rope(config, backend.device)
        *first, self._last_layer = [Layer(config, load, backend, each) for each in self.layers]

        def first_layers(x: Tensor, rotations: Tensor, attention: Attention) -> None:
            for layer in first:
                layer.forward(x, rotations, attention)

        self._first_layers = backend.stack(first_layers)
        self._norm = load.norm("model.norm")

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attention: Attention,
        wanted: list[int] | None,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        x = self._embed(token_ids)
        rotations = self._rope.rotations(positions)
        self._first_layers(x, rotations, attention)
        # No layer follows, so a row that is not wanted has only to leave its KV.
        return self._last_layer.forward(x, rotations, attention, wanted)

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x))


class Layer:
    def __init__(
        self, config: ModelConfig, load: Parameters, backend: Backend, layer: AttentionLayer
    ) -> None:
        self._layer = layer
        hidden, head, mlp = config.hidden_size, config.head_size, config.mlp_size
        q_size, kv_size = config.num_heads * head, config.num_kv_heads * head
        self._qkv_shape = -1, config.heads.num_qkv, head
        name = f"model.layers.{layer.kv_index}"
        a, m = f"{name}.self_attn", f"{name}.mlp"

        self._attention_norm = load.norm(f"{name}.input_layernorm")
        self._qkv = load.linear(
            {f"{a}.q_proj": q_size, f"{a}.k_proj": kv_size, f"{a}.v_proj": kv_size},
            hidden,
            config.qkv_bias,
        )
        self._qk_norm = load.qk_norm(a) if config.qk_norm else None
        self._output = load.linear({f"{a}.o_proj": hidden}, q_size, config.output_bias)

        self._mlp_norm = load.norm(f"{name}.post_attention_layernorm")
        self._gate_up = load.linear(
            {f"{m}.gate_proj": mlp, f"{m}.up_proj": mlp}, hidden, config.mlp_bias
        )
        self._gate = backend.gate
        self._down = load.linear({f"{m}.down_proj": hidden}, mlp, config.mlp_bias)

    def forward(
        self, x: Tensor, rotations: Tensor, attention: Attention, wanted: list[int] | None = None
    ) -> Tensor:
        """Returns the output for the wanted rows of x. If all are wanted, it is x itself."""
        qkv = self._qkv(self._attention_norm(x)).view(self._qkv_shape)
        if self._qk_norm:
            self._qk_norm(qkv)

        if wanted == []:
            attention.store(self._layer, qkv, rotations)
            return x[:0]
        attended = attention(self._layer, qkv, rotations)
        if wanted is not None:
            x, attended = x[wanted], attended[wanted]
        x = self._output(attended, add_to=x)

        gated = self._gate(self._gate_up(self._mlp_norm(x)))
        return self._down(gated, add_to=x)
