"""No command ends the server, and no value from a tenant or an operator ends the session."""

import asyncio
import contextlib
import os

import pytest

from prefixgate import Error
from prefixgate_worker.vllm_plugin import protocol as p
from tests.support.system import GREEDY, VOCAB, B, tokens
from tests.support.vllm.fuzz import FILE_BYTES, Fuzzer, raw_session, shared_file
from tests.support.vllm.real import Vllm
from tests.support.vllm.variants import tiny_vllm

pytestmark = pytest.mark.slow

CONTEXT, POOL = 256, 40
FLAGS = [
    *("--max-model-len", CONTEXT, "--num-gpu-blocks-override", POOL + 1),
    *("--max-num-seqs", 4, "--max-num-batched-tokens", 96),
]
SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "3")))
PROMPT = tokens(3 * B + 1, 0)
SHORT = p.Sampling(max_tokens=8)


@pytest.fixture(scope="module")
async def vllm(tiny_model, release):
    async with Vllm(tiny_model, *FLAGS, release=release).running() as vllm:
        yield vllm


async def fuzz(vllm, seed, num_messages):
    """Returns the session, having checked that it is whole and that nothing has leaked."""
    with shared_file() as name:
        async with raw_session(vllm) as session:
            expected = await session.generate(PROMPT, SHORT)
            await session.call(p.Attach, name, FILE_BYTES)
            fuzzer = Fuzzer(session, name, seed)
            for count in range(num_messages):
                await session.send(fuzzer.message())
                if not count % 4:
                    assert not (await session.call(p.Ask, [], True)).leaked_blocks

            await session.finish_all()
            for tenant in session.tenants:
                await session.call(p.Purge, tenant, b"")
            status = await session.call(p.Ask, [], True)
            assert (status.free_blocks, status.num_running) == (session.server.num_blocks, 0)
            assert not any(await vllm.memory.nonzero_bytes())
            assert await session.generate(PROMPT, SHORT) == expected
    assert "method failed" not in vllm.log.read_text()  # vLLM only logs an error in a command.
    return session


@pytest.mark.parametrize("seed", SEEDS)
async def test_no_message_ends_the_server_or_leaks_a_block(vllm, seed):
    session = await fuzz(vllm, seed, 800)
    assert {"done", "invalid", "aborted"} <= {each.finish for each in session.outputs}
    assert {p.Admitted, p.Preempted, p.Evicted} <= {*map(type, session.reports)}
    assert session.rejections


@pytest.mark.long
@pytest.mark.parametrize("variant", ["two-ranks", "windows", "mamba", "ngram"])
async def test_no_message_ends_another_kind_of_server(tmp_path, release, variant):
    async with tiny_vllm(variant, tmp_path, *FLAGS, release=release).running() as vllm:
        for seed in SEEDS[: 1 if variant == "ngram" else None]:
            await fuzz(vllm, f"{variant} {seed}", 150 if variant == "ngram" else 600)


async def test_a_session_that_ends_in_any_state_leaves_nothing(vllm):
    for seed in range(4):
        with shared_file() as name:
            async with raw_session(vllm) as session:
                await session.call(p.Attach, name, FILE_BYTES)
                fuzzer = Fuzzer(session, name, f"cut {seed}")
                for count in range(120):
                    await session.send(fuzzer.message())
                    if count < 100 and not count % 4:
                        await session.call(p.Ask, [])
    async with raw_session(vllm) as session:
        await session.call(p.Purge, "a", b"")  # Its receipt comes after all earlier erasures.
        assert (await session.call(p.Ask, [])).free_blocks == POOL
        assert await vllm.memory.nonzero_bytes() == [0]


@pytest.mark.parametrize(
    "values",
    [
        {"repetition_penalty": 1e-45},
        {"repetition_penalty": 1e30},
        {"logit_bias": {5: 1e30}},
        {"logit_bias": dict.fromkeys(range(p.MAX_BIASED_TOKENS + 1), 1.0)},
        {"stop_token_ids": [*range(p.MAX_STOP_TOKENS + 1)], "min_tokens": 1},
    ],
    ids=lambda values: str(values)[:30],
)
async def test_what_would_break_a_gpus_sampler_is_rejected(vllm, values):
    async with raw_session(vllm) as session:
        await session.send(p.Submit(p.Tag(1, "a"), b"", bytes(4), p.Sampling(**values)))
        await session.until(lambda: session.rejections or session.outputs)
        assert not session.outputs


async def test_the_longest_answer_that_can_be_asked_for_ends_with_the_context(vllm):
    async with raw_session(vllm) as session:
        sampling = p.Sampling(max_tokens=2**31 - 1, min_tokens=2**31 - 1)
        token_ids, finish = await session.generate(tokens(CONTEXT - 3, 0), sampling)
        assert (len(token_ids), finish) == (3, "done")


MOST = 2**53 - 1
TENANTS = {
    "a": {"max_concurrent_requests_per_gateway": None},
    "least": {"weight": 0.001, "idle_ttl_seconds": 5e-324, "max_cached_tokens_per_worker": 0},
    "most": {"weight": 10**6, "idle_ttl_seconds": 1e308, "max_cached_tokens_per_worker": MOST},
    "reserved": {"reserved_tokens_per_worker": MOST},
}
DRAWN = {"temperature": 2, "ignore_eos": True}
OPTIONS = [
    DRAWN | {"top_k": 2**31 - 1, "seed": -(2**63)},
    DRAWN | {"top_p": 1e-45, "min_p": 1e-45, "seed": 2**63 - 1},
    {"temperature": 1e-45, "top_p": 0, "min_p": 1, "seed": -1},
    {"temperature": 1e-5, "repetition_penalty": 0.0100001, "logit_bias": {5: 100}},
    DRAWN | {"presence_penalty": -2, "frequency_penalty": 2, "repetition_penalty": 2},
    {"logit_bias": dict.fromkeys(range(VOCAB), -100), "logprobs": True, "top_logprobs": 20},
    {"stop_token_ids": range(3, p.MAX_STOP_TOKENS), "min_tokens": 4},
    {"response_format": {"type": "json_object"}, "min_tokens": 4, "logprobs": True},
    {"cache_scope": "\N{SNOWMAN}" * 256},
    {"token_ids": [0]},
    {"token_ids": tokens(CONTEXT - 1, 1), "max_tokens": 1},
    {"token_ids": tokens(CONTEXT - 5, 2), "max_tokens": None, "min_tokens": 2**31 - 1},
]
REFUSED = [
    {"stop_token_ids": range(VOCAB), "min_tokens": 4},
    {"token_ids": tokens(CONTEXT, 1), "max_tokens": 1},
    {"token_ids": [VOCAB]},
    {"max_tokens": 2**31 - 1},
    {"temperature": float("nan")},
]


@contextlib.asynccontextmanager
async def in_one_session(system):
    yield
    await system.settled()
    assert system.workers[0].inner.engine.resets["away"] == 0


@pytest.mark.parametrize("tenant", TENANTS)
async def test_no_value_from_a_tenant_or_its_quota_ends_the_session(vllm, start, tenant):
    system = await start(**vllm.settings, tenants=TENANTS)
    client, base = system.client(tenant), {"token_ids": PROMPT, "max_tokens": 4, "timeout": 60}
    async with in_one_session(system):
        await system.client("reserved").generate(**base)
        answers = await asyncio.gather(*(client.generate(**base | each) for each in OPTIONS))
        assert all(answer.finish_reason for answer in answers)
        for options in REFUSED:
            with pytest.raises(Error, match="INVALID_ARGUMENT"):
                await client.generate(**base | options)
        for length in (1, B, CONTEXT - 1, CONTEXT):
            try:
                await client.warm(token_ids=tokens(length, 3), pin_seconds=86_400, timeout=60)
            except Error as error:
                assert error.code.name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "UNAVAILABLE")
        await client.purge()


async def test_the_most_answers_and_the_workers_largest_settings_are_served(vllm, start):
    settings = {"step_tokens": 2**40, "protection_seconds": 1e308}
    system = await start(**vllm.settings, tenants=TENANTS, **settings)
    async with in_one_session(system):
        answer = await system.client().generate(token_ids=PROMPT, max_tokens=2, n=128, **GREEDY)
        assert len(answer.choices) == 128 and len({each.text for each in answer.choices}) == 1
