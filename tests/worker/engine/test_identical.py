"""Seeded traffic on tiny models: each answer has the bits it has alone, cold and undrafted."""

import asyncio
import functools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.tenants import Tenant
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.settings.store import WorkerStoreOptions
from prefixgate.internal.settings.worker import ComputeOptions
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker import verification
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.grammars.grammars import Grammars
from prefixgate_worker.store.tier import Storage
from tests.support.checkpoints import HYBRIDS, make_checkpoint, make_tiny
from tests.support.system import VOCAB, tokens
from tests.worker.helpers import submit
from tests.worker.model.driver import poisoned_runner, using_threads
from tests.worker.store.test_tier import GatedStore, flushed

FEW = dict.fromkeys([70, 71, 72], 12.0)  # Answers then repeat themselves, and drafts are right.
SAMPLINGS = [
    {},
    {"logit_bias": FEW},
    {"logit_bias": FEW, "temperature": 0.8, "top_p": 0.9},
    {"logit_bias": FEW, "frequency_penalty": 0.05, "repetition_penalty": 1.1},
    {"logit_bias": FEW, "stop_token_ids": [72], "min_tokens": 30, "temperature": 1},
    {"grammar": "start: /(red |green |grey ){9}/", "stop_token_ids": [2], "temperature": 1},
]
GEMMA_3 = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 70}
IN_CI = ("qwen3 in float32", "gemma2", "gated_delta", "mamba2")
MODELS = {
    "llama": functools.partial(make_checkpoint, family="llama"),
    "qwen3 in float32": functools.partial(make_checkpoint, family="qwen3", dtype="float32"),
    "smollm2 in float16": functools.partial(make_checkpoint, family="smollm2", dtype="float16"),
    "mistral with a window": functools.partial(
        make_checkpoint, family="mistral", sliding_window=300
    ),
    "gemma2": functools.partial(make_tiny, model_type="gemma2", max_position_embeddings=2048),
    "gemma3": functools.partial(
        make_tiny, model_type="gemma3_text", max_position_embeddings=2048, **GEMMA_3
    ),
    **HYBRIDS,
}
MAX_TOKENS = 60


class Worker:
    def __init__(self, folder, *, block_size=16, threads=1, room=2000, host=0, kv_dtype, **options):
        """`room` and `host` are in tokens. The room has two copies of any recurrent state too."""
        settings = {"block_size": block_size, "kv_dtype": kv_dtype, "threads": threads}
        load = functools.partial(poisoned_runner, folder, **settings)
        with using_threads(threads):
            runner = load(num_blocks=(num_blocks := max(room, 2000) // block_size))
            shape = runner.state_shape
            if host or room < 2000 or shape.state_pages:
                host_bytes = host // block_size * runner.block_bytes * (4 if any(shape) else 1)
                num_blocks = room // block_size + shape.state_pages * (2 if room < 2000 else 40)
                runner = load(num_blocks=num_blocks, host_bytes=host_bytes)
        assert runner.is_exact
        self._grammars, self._thread = Grammars(Checkpoint(folder), VOCAB), ThreadPoolExecutor(1)
        parts = {"grammars": self._grammars, "executor": self._thread}
        if store := options.pop("store", None):
            use = WorkerStoreOptions(kv_store_wait_seconds=30)
            parts["storage"] = Storage(store, store.record, use)
        self.engine = Engine(runner, block_size, ComputeOptions(**options), **parts)
        self.engine.kv.quotas.update({"a": Tenant(keys=[])})

    async def __aenter__(self):
        engine = self.engine
        self._running = background(engine.run(), *([engine.store.run()] if engine.store else []))
        await self._running.__aenter__()
        return self

    async def __aexit__(self, *error):
        if self.engine.store:
            await flushed(self.engine)
        await self._running.__aexit__(*error)
        self._grammars.close()
        self._thread.shutdown()

    async def answer(self, prompt, sampling, **fields):
        size = self.engine.block_size
        request = submit(self.engine, "a", prompt, MAX_TOKENS, size, sampling=sampling, **fields)
        await asyncio.wait_for(request.ended(), 60)
        assert not request.refusal
        return request


def bits(request):
    return request.tokens, request.logprobs, request.top_logprobs, request.finish_reason


def disturb(engine, rng):
    """Makes some batches fail after all their writes, some masks late, and some requests yield."""
    runner, scheduler, counts = engine.runner, engine.scheduler, Counter()
    step, ready, schedule_decodes = runner.step, verification._ready, scheduler._schedule_decodes

    def preempting():
        schedule_decodes()
        if (running := engine.queues.running()) and rng.random() < 0.03:
            scheduler._preempt(rng.choice(running))
            engine.wake()

    def some_ready(draws, deadline):
        late = [d for d in draws if d.steering and d.steering.mask and rng.random() < 0.3]
        counts["late masks"] += len(late)
        return ready([draw for draw in draws if draw not in late], deadline)

    def failing(chunks):
        with mock.patch.object(verification, "_ready", some_ready):
            sampled = step(chunks)
        if len(chunks) > 1 and rng.random() < 0.2:
            counts["failed steps"] += 1
            raise MemoryError
        return sampled

    runner.step, scheduler._schedule_decodes = failing, preempting
    return counts


async def check(folder, kv_dtype, seed, tmp_path):
    rng, prefix = random.Random(seed), tokens(560, seed)
    samplings = [Sampling(**each, seed=seed, top_logprobs=3) for each in SAMPLINGS]
    firsts = [
        (prefix[: rng.choice([256, 530, 560])] + tokens(rng.randrange(1, 40), seed + n + 1), each)
        for n, each in enumerate(samplings)
    ]
    async with Worker(folder, kv_dtype=kv_dtype, speculative_tokens=0, step_tokens=999) as plain:
        cold = functools.partial(plain.answer, namespace_key=b"")
        expected = [await cold(*each) for each in firsts]
        seconds = [([*each.tokens, 5, 6], each.sampling) for each in expected]
        expected += [await cold(*each) for each in seconds]
    assert not any(each.cached_tokens for each in expected)

    async def serve(*, together, is_disturbed=False, fields=None, **settings):
        drawn = {"threads": rng.choice([1, 2, 3, 5]), "step_tokens": rng.choice([7, 64, 333])}
        async with Worker(folder, kv_dtype=kv_dtype, **drawn | settings) as worker:
            served = []
            counts = disturb(worker.engine, random.Random(seed)) if is_disturbed else None
            for turn in (firsts, seconds):
                answers = [worker.answer(*each, **fields or {}) for each in turn]
                served += await asyncio.gather(*answers) if together else [await a for a in answers]
        assert [*map(bits, served)] == [*map(bits, expected)]
        if is_disturbed:
            assert counts["late masks"] and counts["failed steps"]
            assert worker.engine.stats.preemptions
        return worker.engine, served

    engine, served = await serve(together=True, block_size=rng.choice([1, 5, 16, 48]), room=4000)
    assert engine.stats.steps < engine.stats.generated_tokens
    assert any(b.cached_tokens > a.num_input for a, b in zip(served, served[6:], strict=False))
    tight = {"room": 752}
    _, window_pages, window_blocks = engine.runner.state_shape
    if window_pages:  # Its requests need less room, and wait for it where others are preempted.
        in_window = (window_blocks * engine.block_size + 96) * window_pages
        tight = {"room": (752 + in_window) // (1 + window_pages), "step_tokens": 64}
    engine, _ = await serve(together=True, speculative_tokens=15, **tight)
    assert engine.stats.preemptions or window_pages
    engine, _ = await serve(together=False, host=3000, **tight)
    assert engine.stats.reused_tokens["_other"]["host"]
    if not engine.runner.state_shape.state_pages:
        assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens

    stored = {"store": GatedStore(tmp_path), "room": 4000}
    fields = {"scope_id": b"s" * 16, "stored_runs": 0, "instruction_tokens": 256}
    await serve(together=True, is_disturbed=True, fields=fields, **stored)
    fields |= {"stored_runs": 1, "resumable_runs": 1}
    _, served = await serve(together=False, fields=fields, **stored)
    assert served[0].loaded_tokens == 256


@pytest.mark.parametrize("kv_dtype", ["auto", pytest.param("float16", marks=pytest.mark.slow)])
async def test_every_condition_gives_the_same_bits(tiny_model, tmp_path, kv_dtype):
    await check(tiny_model, kv_dtype, 0, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "model"),
    [
        pytest.param(seed, model, marks=[] if model in IN_CI else pytest.mark.long)
        for seed, model in enumerate(MODELS, 1)
    ],
)
async def test_so_it_does_on_other_models(tmp_path, seed, model):
    await check(MODELS[model](tmp_path / "model"), ["auto", "float16"][seed % 2], seed, tmp_path)
