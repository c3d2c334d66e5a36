"""That an exact backend gives a row the same bits, however the row comes to be computed."""

from dataclasses import replace

import torch

from prefixgate_worker.model.backends.cuda import tiling
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Window
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.decoder import NativeDecoder
from prefixgate_worker.runner import Chunk
from tests.worker.model.backends.cuda.kernel_checks import backend_of, launches
from tests.worker.model.driver import random_tokens

BLOCK_SIZE = 4
TINY = ModelConfig(
    vocab_size=259,
    hidden_size=40,
    mlp_size=24,
    num_layers=2,
    num_heads=2,
    num_kv_heads=1,
    head_size=16,
    context_tokens=4096,
    norm_eps=1e-5,
    rope_theta=10_000.0,
    tied_embeddings=True,
)


class SeededWeights:
    def __init__(self):
        self._generator = torch.Generator().manual_seed(0)

    def __contains__(self, name):
        return name != "lm_head.weight"

    def read(self, name, *shape):
        noise = torch.randn(shape, generator=self._generator)
        return noise * shape[1] ** -0.5 if len(shape) == 2 else noise * 0.1 + 1


def check_model(config, dtype, device, kv_dtype=None, num_sharers=2):
    """The logits of a prompt's last rows: cold, warm, rechunked, decoded, drafted and batched."""
    backend = backend_of(dtype, device, exact=True)
    decoder = NativeDecoder(config, SeededWeights(), backend)
    # The last rows lie on both sides of the end of the second segment.
    cached = 2 * tiling.SEGMENT - BLOCK_SIZE
    tokens, shared = random_tokens(cached + 6), range(cached // BLOCK_SIZE)
    memory = KVMemory(decoder.layers, 4096, BLOCK_SIZE, kv_dtype or dtype, backend.device)
    memory.tensors[0].fill_(torch.nan)
    forward, fresh = backend.prepare(decoder, memory), iter(range(len(shared), 4096))

    def table(prefix=shared):
        return [*prefix, *(next(fresh) for _ in range(len(shared) + 2 - len(prefix)))]

    def logits(blocks, cuts, others=()):
        rows = []
        for start, stop in zip(cuts, [*cuts[1:], len(tokens)], strict=True):
            batch = Batch.of([Chunk(tokens[start:stop], start, blocks, None), *others], BLOCK_SIZE)
            first = batch.first_rows[batch.order.index(0)]
            wanted = [*range(first + max(cached - start, 0), first + stop - start)]
            if len(x := forward(replace(batch, sampled_rows=wanted))):
                rows.append(decoder.logits(x))
        return torch.cat(rows)

    cold = logits(table(), [0])
    assert cold.isfinite().all()
    assert torch.equal(logits(table(), [cached]), cold), "warm"
    assert torch.equal(logits(table([]), [0, 11, cached + 1]), cold), "rechunked"
    assert torch.equal(logits(table(), range(cached, len(tokens))), cold), "decoded"
    others = [Chunk([5 + i] * (1 + i % 3), cached, table(), None) for i in range(num_sharers)]
    others.append(Chunk([7], 0, table([]), None))
    with launches() as shapes:
        assert torch.equal(logits(table(), [cached, cached + 4], others), cold), "batched"
    assert all(shape.shares for shape in shapes)


def check_attention(heads, dtype, device, num_sharers=2):
    """With a window, a soft cap and sinks: a row alone, in a chunk, and beside sharers."""
    backend, segment = backend_of(dtype, device, exact=True), tiling.SEGMENT
    sinks = torch.linspace(-1, 3, heads.num_q, device=device)
    generator, position = torch.Generator().manual_seed(0), 3 * segment + 4
    num_blocks = position // BLOCK_SIZE + 1

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    for window in (Window(2 * segment + 3), Window(segment + segment // 2 + 1, slides=False)):
        layer = AttentionLayer(0, heads, 0.2, window, 20.0, sinks)
        memory = KVMemory([layer], num_blocks + num_sharers, BLOCK_SIZE, dtype, backend.device)
        memory.tensors[0].copy_(noise(*memory.tensors[0].shape))
        qkv = noise(9 + num_sharers, heads.num_qkv, heads.size)
        chunk = Chunk([0] * 9, position - 8, range(num_blocks), None)
        alone = Chunk([0], position, range(num_blocks), None)
        sharers = [
            replace(alone, blocks=[*range(num_blocks - 1), num_blocks + i])
            for i in range(num_sharers)
        ]
        in_chunk, by_itself, batched = (
            backend.attention(memory, Batch.of(chunks, BLOCK_SIZE))(layer, rows.clone(), None)
            for chunks, rows in [
                ([chunk], qkv[:9]),
                ([alone], qkv[8:9]),
                ([alone, *sharers], qkv[8:]),
            ]
        )
        assert torch.equal(by_itself[0], in_chunk[8])
        assert torch.equal(by_itself[0], batched[0])
