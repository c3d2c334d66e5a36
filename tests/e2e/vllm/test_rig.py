"""The rig's own parts, on a stock vLLM: its kernels, and its view of the KV tensors."""

import asyncio
import random

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.system import B, parse_metrics
from tests.support.vllm.variants import EACH_RELEASE, VARIANTS, tiny_vllm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=EACH_RELEASE)
def release(request):
    return request.param


@pytest.fixture(scope="module", params=VARIANTS)
async def vllm(request, release, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("model"), ["--max-num-batched-tokens", "128"]
    async with tiny_vllm(
        request.param, folder, *flags, plugin=False, release=release
    ).running() as v:
        yield v


async def complete(vllm, prompt, max_tokens=20):
    """Returns the greedy answer's tokens, their log-probabilities, and the cached count."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "logprobs": 0}
    async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
        reply = (await http.post(f"{vllm.url}/v1/completions", json=body)).raise_for_status().json()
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
    samples = parse_metrics(await vllm.fetch("/metrics"))
    drafted = sum(s.value for s in samples if s.name == "vllm:spec_decode_num_draft_tokens_total")
    assert bool(drafted) == vllm.triton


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
    await vllm.fetch("/reset_prefix_cache", "POST")
    assert all(await memory.remaining(new)) and all(await memory.remaining(in_blocks))
