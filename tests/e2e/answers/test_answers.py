"""The cache never changes an answer: real checkpoints, end to end, against `transformers`."""

import asyncio
import contextlib
import random

import pytest
import torch

from tests.support.checkpoints import (
    CURRENT_FAMILIES,
    FAMILIES,
    GPT2,
    GRANITE,
    REAL_MODEL,
    make_checkpoint,
    make_tiny,
)
from tests.support.reference import Reference
from tests.support.system import GREEDY, B, eventually, tokens

CHUNK = 48


async def ask(client, prompt, max_tokens=8, **options):
    return await client.generate(
        token_ids=prompt, max_tokens=max_tokens, logprobs=True, **GREEDY | options
    )


def assert_same(answer, reference):
    token_ids, logprobs = reference
    assert answer.token_ids == token_ids
    assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)


async def check_cold_warm_and_bypassed(system, model, prompts):
    """The prompts share a prefix of at least two blocks."""
    reference = await asyncio.to_thread(Reference, model)
    expected = [await asyncio.to_thread(reference.generate, prompt, 8) for prompt in prompts]
    alone, batched = system.client("a"), system.client("b")

    cold, warm = await ask(alone, prompts[0]), await ask(alone, prompts[0])
    bypassed = await ask(alone, prompts[0], bypass_cache=True)
    reusable = (len(prompts[0]) - 1) // B * B
    assert [a.usage.cached_tokens for a in (cold, warm, bypassed)] == [0, reusable, 0]
    for answer in (cold, warm, bypassed):
        assert_same(answer, expected[0])

    for options, least_cached in [({}, 0), ({}, 2 * B), ({"bypass_cache": True}, 0)]:
        steps = system.engine.stats.steps
        answers = await asyncio.gather(*(ask(batched, prompt, **options) for prompt in prompts))
        assert system.engine.stats.steps - steps < 8 * len(prompts), "they did not share steps"
        for answer, each in zip(answers, expected, strict=True):
            assert_same(answer, each)
            assert answer.usage.cached_tokens >= least_cached


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
async def test_each_family_matches_transformers(start, tmp_path, family):
    model = make_checkpoint(tmp_path, family, sharded=family == "qwen2")
    system = await start(model=model, model_free=False, threads=1)
    prompts = [tokens(70, 0) + tokens(n, n) for n in (1, 9, 26, 40)]
    await check_cold_warm_and_bypassed(system, model, prompts)


@pytest.mark.slow
@pytest.mark.parametrize("family", CURRENT_FAMILIES)
async def test_the_transformers_decoder_matches_too_and_when_preempted(start, tmp_path, family):
    """Every prompt is longer than the models' window, and than a step."""
    model, options = make_tiny(tmp_path, family), {"threads": 1, "kv_blocks": 24, "step_tokens": 32}
    system = await start(model=model, model_free=False, decoder="transformers", **options)
    prompts = [tokens(40, 0) + tokens(n, n) for n in (1, 9, 26)]
    await check_cold_warm_and_bypassed(system, model, prompts)

    # Each fits beside the others at first, and together they outgrow the pool.
    reference, prompts = Reference(model), [tokens(40, n) for n in range(10, 16)]
    before = system.engine.stats.preemptions
    answers = await asyncio.gather(*(ask(system.client(), prompt, 50) for prompt in prompts))
    assert system.engine.stats.preemptions > before
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = reference.logprobs(prompt + answer.token_ids[:-1])[-50:]
        for theirs in (expected[range(50), answer.token_ids], expected.amax(dim=1)):
            assert answer.logprobs == pytest.approx(theirs.tolist(), abs=1e-3)


@pytest.mark.long
@pytest.mark.timeout(600)  # It may have 1.2 GB to download.
async def test_three_real_models_answer_behind_one_gateway(start):
    models = {"granite": GRANITE, "gpt2": GPT2, "smollm2": REAL_MODEL}
    system = await start(models=models, model_free=False, kv_blocks=32, threads=1)
    client, text = (
        system.client(),
        "The harbour town keeps three ferries, and each leaves hourly. " * 4,
    )
    same_tokens = [1000 + 7 * n for n in range(3 * B + 1)]
    for name, model in models.items():
        reference = await asyncio.to_thread(Reference, model)
        own_tokens = system.gateway.inner.models.find(name).tokenizer.backend.encode(text).ids
        for prompt in (own_tokens, same_tokens):
            expected = await asyncio.to_thread(reference.generate, prompt, 8)
            for cached in (0, (len(prompt) - 1) // B * B):
                answer = await ask(client, prompt, model=name)
                assert answer.usage.cached_tokens == cached
                assert_same(answer, expected)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in (await client.generate(messages=chat, temperature=0, max_tokens=20)).text


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama3", "qwen3"])
async def test_auto_takes_cuda_and_matches_transformers_there_too(start, tmp_path, family):
    model = make_checkpoint(tmp_path, family)
    system = await start(model=model, model_free=False, device="auto", dtype="float32")
    assert system.engine.runner.backend.name == "triton"
    prompts = [tokens(70, 0) + tokens(n, n) for n in (1, 9, 26, 40)]
    await check_cold_warm_and_bypassed(system, model, prompts)
    for tenant in "ab":
        await system.client(tenant).purge()
    assert not any(
        system.engine.runner.block(n).any() for n in range(system.engine.kv.pool.num_blocks)
    )


@pytest.mark.slow
async def test_the_real_model_matches_transformers(start, real_model, real_tokenizer):
    system = await start(model=real_model, model_free=False, kv_blocks=64)
    shared = "The harbour town keeps three ferries, and each leaves on the hour. " * 4
    endings = ["The first ferry", "Tickets cost", "In winter, when the fog is thick, the"]
    prompts = [real_tokenizer.backend.encode(shared + ending).ids for ending in endings]
    await check_cold_warm_and_bypassed(system, real_model, prompts)

    from transformers import AutoTokenizer

    chat = [{"role": "user", "content": "Name a colour."}]
    template = AutoTokenizer.from_pretrained(real_model).apply_chat_template
    token_ids = template(chat, add_generation_prompt=True)["input_ids"]
    by_chat = await system.client().generate(messages=chat, temperature=0, max_tokens=40)
    by_ids = await system.client().generate(token_ids=token_ids, temperature=0, max_tokens=40)
    assert (by_chat.usage.prompt_tokens, by_chat.text) == (len(token_ids), by_ids.text)


@pytest.fixture(scope="module")
def reference(tiny_model):
    return Reference(tiny_model)


@pytest.fixture
async def system(start):
    return await start(model_free=False, threads=1, step_tokens=CHUNK)


def listed_blocks(system):
    return [system.engine.runner.block(b.id) for b in system.engine.kv.pool.cached("a").values()]


async def test_a_corrupted_cached_block_is_noticed(system, reference):
    """So the warm answers in this file do come from the cached KV."""
    client, prompt = system.client(), tokens(70, 1)
    assert_same(await ask(client, prompt), reference.generate(prompt, 8))
    with torch.inference_mode():
        listed_blocks(system)[1].neg_()
    with pytest.raises(AssertionError):
        assert_same(await ask(client, prompt), reference.generate(prompt, 8))


async def test_lengths_around_a_block_and_a_chunk(system, reference):
    client, text = system.client(), tokens(2 * CHUNK, 1)
    snapshots = []
    for length in (1, B - 1, B, B + 1, 2 * B, CHUNK - 1, CHUNK, CHUNK + 1):
        for scope in ("", f"cold at {length}"):
            for _ in range(3):
                answer = await ask(client, text[:length], cache_scope=scope)
                assert_same(answer, reference.generate(text[:length], 8))
                snapshots += [block.clone() for block in listed_blocks(system)[len(snapshots) :]]
    assert len(snapshots) > 10
    for block, snapshot in zip(listed_blocks(system), snapshots, strict=True):
        assert block.equal(snapshot), "a shared block was written again"


async def test_unwritten_blocks_never_hit_and_nan_never_leaks(system, reference):
    engine, client, prompt = system.engine, system.client(), tokens(5 * CHUNK, 1)
    step, loop = engine.runner.step, asyncio.get_running_loop()

    def fill_with_nan(blocks):
        with torch.inference_mode():
            for block in blocks:
                engine.runner.block(block).fill_(torch.nan)

    def abort_in_the_second_step(chunks):
        if chunks[0].start:
            engine.runner.step = step
            [running] = engine.requests()
            loop.call_soon_threadsafe(request.cancel)
            waiting = eventually(lambda: running.done)
            asyncio.run_coroutine_threadsafe(waiting, loop).result()
        return step(chunks)

    fill_with_nan(range(engine.kv.pool.num_blocks))
    engine.runner.zero, engine.runner.step = fill_with_nan, abort_in_the_second_step
    request = asyncio.create_task(ask(client, prompt))
    with pytest.raises(asyncio.CancelledError):
        await request
    await system.settled()

    answer = await ask(client, prompt)
    assert answer.usage.cached_tokens == CHUNK
    assert_same(answer, reference.generate(prompt, 8))


@pytest.mark.slow
async def test_eight_tenants_in_a_tiny_pool_each_get_their_solo_answer(start, reference):
    names = [f"t{n}" for n in range(8)]
    system = await start(
        model_free=False, threads=1, kv_blocks=20, step_tokens=32, tenants={n: {} for n in names}
    )
    prompts = [tokens(20, n % 2) + tokens(7 * n, n) for n in range(1, 7)]
    expected = [reference.generate(prompt, 40) for prompt in prompts]

    async def tenant(name):
        client, rng = system.client(name), random.Random(name)
        for _ in range(5):
            n = rng.randrange(len(prompts))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rng.random() / 20 if rng.random() < 0.3 else None):
                    assert_same(await ask(client, prompts[n], 40), expected[n])

    await asyncio.gather(*map(tenant, names + names))
    assert system.engine.stats.preemptions > 0
    await system.settled()


async def test_seeded_sampling_is_the_same_cold_warm_and_batched(system):
    client, prompt = system.client(), tokens(60, 1)

    async def sample(seed):
        return (await ask(client, prompt, 20, temperature=1, top_p=0.9, seed=seed)).token_ids

    cold = await sample(7)
    batch = await asyncio.gather(sample(7), sample(8), sample(None), sample(None))
    assert batch[0] == cold
    assert len({tuple(answer) for answer in batch}) == 4


async def test_new_weights_under_the_old_name_and_address_get_no_hit(start, tmp_path):
    system = await start(model=make_checkpoint(tmp_path), model_free=False, threads=1)
    client, prompt = system.client(), tokens(70, 1)
    old = await ask(client, prompt)
    await system.workers[0].stop()
    await system.serving(0)
    make_checkpoint(tmp_path, seed=1)
    await system.workers[0].start()
    await system.serving(1)

    new = await ask(client, prompt)
    assert new.usage.cached_tokens == 0
    assert new.token_ids != old.token_ids
    assert system.engine.stats.stale_plans == 0
    assert_same(new, Reference(tmp_path).generate(prompt, 8))
