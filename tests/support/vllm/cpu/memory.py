"""Reads a rank's KV tensors for a test. vLLM adds these methods to each rank's worker.

They know nothing of the plug-in. Their arguments arrive as JSON text.
"""

import json

import numpy as np
import torch

RUN_WORDS = 4  # A run is 32 aligned bytes, which chance does not repeat.
_marks = []


class MemoryProbe:
    def probe_nonzero_blocks(self):
        is_used = np.any([pages.any(axis=1) for pages in _layers(self)], axis=0)
        return np.flatnonzero(is_used).tolist()

    def probe_nonzero_bytes(self):
        return [sum(int(np.count_nonzero(each)) for each in _allocations(self))]

    def probe_remember(self, blocks, without):
        blocks, without = json.loads(blocks), json.loads(without)
        parts = _allocations(self) if blocks is None else (each[blocks] for each in _layers(self))
        runs = _runs(parts)
        _marks.append(runs if without is None else np.setdiff1d(runs, _marks[without]))
        return [len(_marks) - 1]

    def probe_remaining(self, mark):
        return [len(np.intersect1d(_marks[json.loads(mark)], _runs(_allocations(self))))]


def _layers(worker):
    """Yields each layer's bytes, with a row for each block id."""
    num_blocks = worker.model_runner.kv_cache_config.num_blocks
    for layer in worker.model_runner.kv_caches:
        yield layer.reshape(num_blocks, -1).view(torch.uint8).numpy()


def _allocations(worker):
    """Returns all the memory that the layers lie in, with any padding between them."""
    storages = (layer.untyped_storage() for layer in worker.model_runner.kv_caches)
    distinct = {storage.data_ptr(): storage for storage in storages}.values()
    return [torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in distinct]


def _runs(parts):
    """Returns a fingerprint of each distinct run that is not all zeros."""
    factors = np.random.default_rng(0).integers(2**63, size=RUN_WORDS, dtype=np.uint64) * 2 + 1
    found = []
    for part in parts:
        words = part.reshape(-1).view(np.uint64).reshape(-1, RUN_WORDS)
        words = words[words.any(axis=1)]
        found.append((words ^ (words >> 32)) @ factors)
    return np.unique(np.concatenate(found))
