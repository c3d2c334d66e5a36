"""Checks of the Triton path that run both on a GPU and, in a process of their own, interpreted."""

import os
from unittest import mock

import torch

from prefixgate_worker.model.backends import pick
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.native.config import ModelConfig
from tests.worker.model.driver import Request, poisoned_runner, random_tokens, run

# (heads, KV heads, head size, block size)
SHAPES = [(8, 2, 128, 16), (9, 3, 64, 5), (2, 2, 24, 1), (7, 1, 32, 48), (20, 1, 8, 256)]
STEPS = [
    [(0, 1)],
    [(700, 1)],
    [(63, 1), (64, 1), (0, 1), (200, 1)],
    [(120, 20)],
    [(0, 65), (190, 1), (170, 17)],
]


def use_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"


def config_of(heads, kv_heads, head_size):
    return ModelConfig(9, 64, 64, 1, heads, kv_heads, head_size, 4096, 1e-5, 10_000.0)


def check_attention(shape, dtype, device, steps=STEPS):
    from prefixgate_worker.model.backends.cuda.attention import triton_attention

    config = config_of(*shape[:3])
    memory = KVMemory(config, 1, shape[3], dtype, torch.device(device))
    pick.check_against_sdpa(triton_attention, config, memory, steps)


def padded_answers(folder):
    """Runs requests through the whole forward pass, padded as it is for a graph."""
    from prefixgate_worker.model.backends.cuda import attention, forward, plan

    def padded_shape(config, batch, exact_shape=attention.exact_shape):
        shape = exact_shape(config, batch)
        return plan.Shape(shape.rows + 3, shape.tiles + 2, shape.tile_rows)

    def backend(decoder, memory):
        return pick.Backend("triton", forward.TritonForward(decoder, memory))

    with (
        mock.patch.object(pick, "cpu_backend", backend),
        mock.patch.object(attention, "exact_shape", padded_shape),
    ):
        runner = poisoned_runner(folder)
        assert runner.backend.name == "triton"
        return run(
            runner,
            Request(random_tokens(35), [0, 9, 4], max_tokens=3),
            Request(random_tokens(2), [2], max_tokens=4),
            chunk_tokens=20,
        )
