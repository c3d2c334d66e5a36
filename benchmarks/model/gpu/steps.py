"""Times whole steps of the runner, from token ids on the host to a token on the host.

The limit is the longer of the arithmetic at this card's measured matrix rate and the bytes at its
measured read bandwidth.
"""

import gc
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.lib.harness import NEW_TOKENS, Targets
from benchmarks.model.gpu.sizes import BLOCK_SIZE, DTYPE, RandomWeights, Size
from benchmarks.model.gpu.timing import median_seconds, ms, print_markdown
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.backends.cuda.backend import CudaBackend
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layout import Layout
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.decoder import NativeDecoder
from prefixgate_worker.model.operations import Backend
from prefixgate_worker.model.torch_runner import TorchRunner, default_step_tokens
from prefixgate_worker.runner import Chunk

DEVICE = torch.device("cuda", 0)
_DEFAULT, _EXACT = "Default", "`--exact`"
_DRAFTED = 3
_TARGET_RATIO = 1.8


@dataclass(frozen=True)
class Case:
    name: str
    steps: list[list[Chunk]]

    def run_on(self, runner: TorchRunner) -> None:
        for chunks in self.steps:
            runner.step(chunks)

    def flops(self, config: ModelConfig) -> float:
        chunks = [chunk for step in self.steps for chunk in step]
        rows = sum(len(chunk.token_ids) for chunk in chunks)
        pairs = sum(len(c.token_ids) * (c.start + (len(c.token_ids) + 1) / 2) for c in chunks)
        sampled = sum(1 + chunk.num_drafted for chunk in chunks if chunk.sampling is not None)
        attention = 2 * pairs * config.num_layers * config.num_heads * config.head_size
        return 2 * (rows * _layer_weights(config) + attention + sampled * _head_weights(config))

    def bytes_read(self, config: ModelConfig) -> int:
        """Weights once a step, and each block once a step however many chunks share it."""
        blocks = sum(len({b for chunk in step for b in chunk.blocks}) for step in self.steps)
        weights = len(self.steps) * _layer_weights(config) + _head_weights(config)
        return weights * DTYPE.itemsize + blocks * bytes_of_a_block(config)


def report(size: Size, targets: Targets) -> None:
    flops, bandwidth = _measure_limits(size)
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: "
        f"{flops / 1e12:.0f} TFLOP/s in bfloat16, {bandwidth / 1e9:.0f} GB/s read\n"
    )
    backends = {
        _DEFAULT: CudaBackend(DTYPE, DEVICE),
        _EXACT: CudaBackend(DTYPE, DEVICE, exact=True),
        "No graphs": CudaBackend(DTYPE, DEVICE, graphs=False),
        "SDPA": TorchBackend(DTYPE, DEVICE),
    }
    config, num_blocks = size.stepped, _blocks_that_fit(size)
    cases = [*_cases(size, num_blocks)]
    columns = {name: _time(size, each, cases, num_blocks) for name, each in backends.items()}
    columns["Limit"] = [
        max(case.flops(config) / flops, case.bytes_read(config) / bandwidth) for case in cases
    ]
    rows = zip(cases, *columns.values(), strict=True)
    print_markdown(["Step, in ms", *columns], ([case.name, *map(ms, row)] for case, *row in rows))

    costs = [a / b - 1 for a, b in zip(columns[_EXACT], columns[_DEFAULT], strict=True)]
    print(f"`--exact` changes these times by {min(costs):+.0%} to {max(costs):+.0%}.\n")
    ratio = columns[_DEFAULT][-1] / columns["Limit"][-1]
    targets.at_most(f"{cases[-1].name} / limit", ratio, _TARGET_RATIO)


def new_runner(
    config: ModelConfig, backend: Backend, num_blocks: int, num_host_blocks: int = 0
) -> TorchRunner:
    """Drop the last runner first, since the card may hold only one."""
    free_the_card()
    decoder = NativeDecoder(config, RandomWeights(config), backend)
    free_the_card()
    memory = KVMemory(decoder.layers, num_blocks, BLOCK_SIZE, DTYPE, DEVICE)
    memory.tensors[0].normal_()
    return TorchRunner(decoder, memory, backend, "", num_host_blocks)


def free_the_card() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def bytes_of_a_block(config: ModelConfig) -> int:
    return Layout(config.attention_layers(), BLOCK_SIZE, DTYPE).block_bytes


def _time(size: Size, backend: Backend, cases: list[Case], num_blocks: int) -> list[float]:
    runner = new_runner(size.stepped, backend, num_blocks)
    return [median_seconds(partial(case.run_on, runner), size.seconds) for case in cases]


def _cases(size: Size, num_blocks: int) -> Iterator[Case]:
    """Those that fit the KV memory, on blocks in random order. The last has the target."""
    rng, step_tokens = random.Random(0), default_step_tokens(DEVICE)
    blocks = rng.sample(range(num_blocks), num_blocks)

    def chunk(start: int, end: int, table: list[int], wanted: int = 1) -> Chunk:
        token_ids = rng.choices(range(size.stepped.vocab_size), k=end - start)
        sampling, used = Sampling() if wanted else None, table[: -(-end // BLOCK_SIZE)]
        return Chunk(token_ids, start, used, sampling, num_drafted=max(wanted - 1, 0))

    for prefix in (size.prefix, *size.long_prefixes):
        if (end := prefix + NEW_TOKENS) <= num_blocks * BLOCK_SIZE:
            spans = [(i, min(i + step_tokens, end)) for i in range(0, end, step_tokens)]
            steps = [[chunk(first, last, blocks, int(last == end))] for first, last in spans]
            tokens = f"{prefix:,} + {NEW_TOKENS}"
            yield Case(f"Cold first token, {tokens}", steps)
            yield Case(f"Warm first token, {tokens}", [[chunk(prefix, end, blocks)]])

    for count, context in [*((n, size.prefix) for n in size.batches), (1, size.long_prefixes[-1])]:
        length = context // BLOCK_SIZE + 1
        if count * length <= num_blocks:
            tables = [blocks[i * length : (i + 1) * length] for i in range(count)]
            step = [chunk(context, context + 1, table) for table in tables]
            yield Case(f"Decode, {count} x {context:,} own tokens", [step])

    shared, (*_, some, most) = size.prefix // BLOCK_SIZE, size.batches
    for count, rows in [(1, 1 + _DRAFTED), (some, 1 + _DRAFTED), (some, 1), (most, 1)]:
        tables = [[*blocks[:shared], blocks[shared + i]] for i in range(count)]
        step = [chunk(size.prefix, size.prefix + rows, table, rows) for table in tables]
        kind = "Decode" if rows == 1 else f"Decode with {_DRAFTED} drafts"
        yield Case(f"{kind}, {count} on {size.prefix:,} shared tokens", [step])


def _measure_limits(size: Size) -> tuple[float, float]:
    """Returns FLOP/s and bytes/s."""
    side = size.matrix_size
    matrix = torch.randn(side, side, dtype=DTYPE, device=DEVICE)
    data = torch.randn(16 * side * side, device=DEVICE)
    multiplying = median_seconds(lambda: [matrix @ matrix for _ in range(10)], size.seconds)
    reading = median_seconds(lambda: [data.sum() for _ in range(10)], size.seconds)
    return 10 * 2 * side**3 / multiplying, 10 * data.nbytes / reading


def _blocks_that_fit(size: Size) -> int:
    free_the_card()
    config = size.stepped
    weights = (_layer_weights(config) + 2 * _head_weights(config)) * DTYPE.itemsize
    fitting = int(0.7 * (torch.cuda.mem_get_info()[0] - weights)) // bytes_of_a_block(config)
    return min(fitting, size.batches[-1] * (size.prefix // BLOCK_SIZE + 1))


def _layer_weights(config: ModelConfig) -> int:
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_size
    return config.num_layers * config.hidden_size * (attention + 3 * config.mlp_size)


def _head_weights(config: ModelConfig) -> int:
    return config.vocab_size * config.hidden_size
