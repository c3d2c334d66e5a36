"""The rig's own parts, on a stock vLLM: its kernels, its view of the KV, and its fake cache."""

import asyncio
import json
import random
from collections import Counter

import msgspec
import pytest
import torch
from transformers import AutoModelForCausalLM

from prefixgate_worker.vllm.stock.events import subscribe
from tests.support.system import B, eventually, tokens
from tests.support.vllm.cache import Cache
from tests.support.vllm.variants import VARIANTS, tiny_vllm

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=VARIANTS)
async def vllm(request, release, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("model"), ["--max-num-batched-tokens", "128"]
    async with tiny_vllm(
        request.param, folder, *flags, plugin=False, release=release
    ).running() as v:
        yield v


async def complete(vllm, prompt, max_tokens=20, **fields):
    """Returns the greedy answer's tokens, their log-probabilities, and the cached count."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "logprobs": 0, **fields}
    reply = json.loads(await vllm.fetch("/v1/completions", "POST", json=body))
    [choice], cached = reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], cached


async def test_answers_are_those_of_transformers_cold_and_cached(vllm):
    model = AutoModelForCausalLM.from_pretrained(vllm.model, dtype=torch.float32)
    prompts = [random.Random(n).choices(range(3, 100), k=n) for n in (5, 4 * B + 5, 11 * B + 9)]
    for is_warm in (False, True):
        answers = await asyncio.gather(*(complete(vllm, prompt) for prompt in prompts))
        for prompt, (answer, logprobs, cached) in zip(prompts, answers, strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits
            best = logits[0, len(prompt) - 1 :].log_softmax(1).max(1)
            assert answer == best.indices.tolist()
            assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
            assert cached == (len(prompt) // B * B if is_warm else 0)
    assert bool(await vllm.metric("vllm:spec_decode_num_draft_tokens_total")) == vllm.triton


async def test_memory_shows_what_a_request_writes_and_that_a_reset_erases_nothing(vllm):
    memory = vllm.memory
    blocks, counts = await memory.nonzero_blocks(), await memory.nonzero_bytes()
    before = await memory.remember()
    assert not any(await memory.remaining(await memory.remember(without=before)))

    await complete(vllm, [*range(150, 250)] * 4, max_tokens=1)
    [written, *others] = [b - a for a, b in zip(blocks, await memory.nonzero_blocks(), strict=True)]
    assert written and others == [written] * ("--tensor-parallel-size" in vllm.flags)
    assert all(b > a for a, b in zip(counts, await memory.nonzero_bytes(), strict=True))
    new, in_blocks = await memory.remember(without=before), await memory.remember(written)
    await vllm.clear_cache()
    assert all(await memory.remaining(new)) and all(await memory.remaining(in_blocks))


def comparable(events, fields):
    """Keeps those fields, and numbers the hashes in the order of their first use."""
    numbers = {None: None}
    for event in events:
        event = {name: event[name] for name in fields[event["type"]]}
        hashes = event["block_hashes"]
        event["block_hashes"] = [numbers.setdefault(each, len(numbers)) for each in hashes]
        yield event | {"parent_block_hash": numbers[event.get("parent_block_hash")]}


async def test_the_quick_tests_cache_has_the_real_counts_and_events(stock_vllm):
    cache, rng, real = Cache(128, B), random.Random(0), []
    with subscribe(stock_vllm.events, stock_vllm.url) as socket:

        async def receive():
            while await socket.poll(100):
                real.extend(msgspec.msgpack.decode((await socket.recv_multipart())[-1])[1])

        async def hears_of_a_clearing():
            await stock_vllm.clear_cache()
            await complete(stock_vllm, [7], max_tokens=1)
            await receive()
            return real

        await eventually(hears_of_a_clearing)
        real.clear()
        num_hits = 0
        for _ in range(80):
            prompt = [t for _ in range(rng.randint(1, 4)) for t in tokens(3 * B, rng.randrange(2))]
            prompt += [9] * rng.randrange(2)
            salt, reports = rng.choice("abc"), rng.random() < 0.3
            extra = {"kv_cache_report_mode": "full"} if reports else None
            *_, cached = await complete(stock_vllm, prompt, 1, cache_salt=salt, vllm_xargs=extra)
            table = cache.reuse(prompt, salt, reports=reports)
            assert cached == len(table) * B
            cache.compute(table, prompt, salt)
            cache.free(table)
            num_hits += bool(cached)
        await receive()
    fields = {event["type"]: [*event] for event in cache.events}
    assert [*comparable(cache.events, fields)] == [*comparable(real, fields)]
    assert min(num_hits, *Counter(event["type"] for event in real).values()) >= 10
    assert fields.keys() == {"BlockStored", "BlockRemoved"}
