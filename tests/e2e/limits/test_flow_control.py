"""An answer is generated no faster than its caller reads, or than its tenant's rate allows."""

import asyncio
import contextlib
import time

import grpc
import pytest

from prefixgate import Error
from prefixgate.internal.runtime.serving import background
from prefixgate.v1.gateway_pb2 import GenerateRequest
from prefixgate_gateway.fleet.attempt import MAX_WINDOW_TOKENS, MIN_WINDOW_TOKENS
from prefixgate_gateway.serving.answering import MAX_MESSAGE_TOKENS
from prefixgate_gateway.tenants.caller import CallKind
from tests.support.readers import grpc_reader, http_reader
from tests.support.system import GREEDY, B, cached, eventually, expected_tokens, key_of, tokens

PROMPT = tokens(B, 1)
BILLED = "prefixgate_completion_tokens_total"


async def all_paused(system, count):
    """Waits until that many answers stay paused, and returns the tokens generated."""
    engine = system.engine

    async def is_still():
        before = engine.stats.generated_tokens
        await asyncio.sleep(0.1)
        num_paused = sum(request.is_paused for request in engine.requests())
        return num_paused == count and engine.stats.generated_tokens == before and before

    return await eventually(is_still, 30)


async def test_the_answers_of_a_caller_that_stops_reading_pause_and_are_billed(start):
    system = await start(kv_blocks=512, max_running_requests=4)
    call = grpc_reader(system, token_ids=PROMPT, n=16, max_tokens=4000, **GREEDY)
    await call.read()
    generated = await all_paused(system, 16)
    assert generated < 16 * 2 * MAX_WINDOW_TOKENS
    await cached(system.client("b"), tokens(400 * B, 2))  # It needs their slots and their blocks.

    call.cancel()
    assert await eventually(lambda: system.gateway.metric(BILLED, tenant="a")) == generated
    await system.settled()


async def test_a_paused_answer_goes_on_unchanged_when_its_caller_reads_again(start):
    system = await start(kv_blocks=64)
    call = grpc_reader(system, token_ids=PROMPT, max_tokens=900, **GREEDY)
    assert await all_paused(system, 1) < 900
    await cached(system.client("b"), tokens(62 * B, 2))
    messages = [message async for message in call]
    assert [t for each in messages for t in each.token_ids] == expected_tokens(PROMPT, 900)
    usage = messages[-1].usage
    assert (usage.cached_tokens, usage.completion_tokens) == (0, 900)
    assert usage.prompt_tokens > B, "it lost blocks, and computed them again"


@pytest.mark.parametrize("bypass_cache", [False, True])
async def test_what_pauses_make_a_worker_compute_again_is_billed(start, monkeypatch, bypass_cache):
    monkeypatch.setattr("prefixgate_gateway.fleet.attempt.MAX_WINDOW_TOKENS", 16)
    system, num_others = await start(kv_blocks=128), 0
    prompt = tokens(100 * B, 1)
    bulky = {"logprobs": True, "top_logprobs": 5}  # So few tokens fit in the caller's buffer.
    call = grpc_reader(
        system, token_ids=prompt, max_tokens=400, bypass_cache=bypass_cache, **bulky, **GREEDY
    )
    for seed in range(2, 5):
        await all_paused(system, 1)
        await cached(system.client("b"), tokens(120 * B, seed))
        num_others += 120 * B
        num_read = 0
        while num_read < 60:
            num_read += len((await call.read()).token_ids)
    while (message := await call.read()) is not grpc.aio.EOF:
        usage = message.usage
    computed = system.engine.stats.computed_tokens - num_others
    assert computed > 3 * len(prompt)
    assert usage.prompt_tokens + usage.completion_tokens == pytest.approx(computed, rel=0.01)


async def test_a_purge_ends_a_stalled_stream_and_frees_its_place(start):
    system = await start(gateways=2, kv_blocks=512)
    call = grpc_reader(system, token_ids=PROMPT, max_tokens=4000, **GREEDY)
    await all_paused(system, 1)
    await system.client(gateway=1).purge()
    await eventually(lambda: not system.gateway.inner.admission.jobs)
    with pytest.raises(grpc.aio.AioRpcError, match="ABORTED"):
        [message async for message in call]


async def test_a_purge_that_is_held_up_does_not_lift_the_token_rate(start):
    system = await start(kv_blocks=512, tenants={"a": {"tokens_per_minute_per_gateway": 600}})
    answer = asyncio.create_task(
        system.client().generate(token_ids=tokens(580, 1), max_tokens=3000, **GREEDY)
    )
    await all_paused(system, 1)
    [job] = system.gateway.inner.admission.jobs
    job.purge(b"")  # The workers are told only after every gateway has confirmed.
    with pytest.raises(Error, match="ABORTED"):
        await answer
    assert system.engine.stats.generated_tokens < 1000


async def test_a_stalled_grpc_stream_ends_after_the_stall_time(start):
    system = await start(stall_seconds=0.3)
    call = grpc_reader(system, token_ids=PROMPT, max_tokens=4000, **GREEDY)
    billed = await eventually(lambda: system.gateway.metric(BILLED))
    assert billed == system.engine.stats.generated_tokens < 4000
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        async for _ in call:
            pass
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert caught.value.details() == "the caller read nothing of the answer for 0.3 s"


@pytest.mark.slow
async def test_a_stalled_http_stream_ends_after_the_stall_time(start):
    system = await start(stall_seconds=0.3, kv_blocks=1024)
    options = {"prompt": PROMPT, "n": 4, "max_tokens": 4000, "logprobs": 20, **GREEDY}
    connection = await http_reader(system, **options)
    billed = await eventually(lambda: system.gateway.metric(BILLED), 30)
    assert billed == system.engine.stats.generated_tokens < 4 * 4000
    assert b'"code":"reader_stalled"' in (await connection.reader.read())[-400:]


class SlowOutlet:
    """A caller that reads one message, and then no more until `is_reading` is set."""

    def __init__(self):
        self.sent, self.is_reading = [], asyncio.Event()

    def send(self, message):
        self.sent.append(message)
        return self.is_reading.is_set()

    async def drain(self):
        await self.is_reading.wait()


async def generate_into(outlet, system, tenant="a", **fields):
    gateway = system.gateway.inner
    credential = await gateway.admission.identify(CallKind.GENERATE, key_of(tenant), "r")
    async with gateway.admission.admit(CallKind.GENERATE, credential, "r", {}) as caller:
        request = GenerateRequest(token_ids=PROMPT, **GREEDY, **fields)
        outlet.sent.append(await gateway.generation.generate(caller, request, outlet))


@pytest.mark.parametrize(("top_logprobs", "most_tokens"), [(0, MAX_MESSAGE_TOKENS), (20, 6)])
async def test_a_backlog_is_joined_and_sent_in_turns_with_other_work(
    start, top_logprobs, most_tokens
):
    system = await start(model_free_step_seconds=0.0001)  # So each token is a message.
    outlet, most_at_once = SlowOutlet(), 0
    fields = {"max_tokens": MAX_WINDOW_TOKENS, "logprobs": True, "top_logprobs": top_logprobs}
    answer = asyncio.create_task(generate_into(outlet, system, **fields))
    await eventually(lambda: system.engine.stats.generated_tokens == MAX_WINDOW_TOKENS)
    outlet.is_reading.set()
    while not answer.done():
        before = len(outlet.sent)
        await asyncio.sleep(0)
        most_at_once = max(most_at_once, len(outlet.sent) - before)
    assert most_at_once == 1
    assert max(len(each.token_ids) for each in outlet.sent) == most_tokens
    sent_ids = [token_id for each in outlet.sent for token_id in each.token_ids]
    assert sent_ids == expected_tokens(PROMPT, MAX_WINDOW_TOKENS)
    if top_logprobs:
        assert [top.token_ids[0] for each in outlet.sent for top in each.top_logprobs] == sent_ids


async def test_a_tenant_past_its_part_of_the_loop_is_paused_and_no_other_is(start):
    system = await start(kv_blocks=512)
    share = system.gateway.inner.access.accounts["a"].throttle.loop_share
    loud = system.client("a").generate(token_ids=PROMPT, max_tokens=900, **GREEDY)
    async with share.queue:  # As while another of its answers waits for the tenant's part.
        share.is_held = True
        answer = asyncio.create_task(loud)
        assert await all_paused(system, 1) == MAX_WINDOW_TOKENS
        await system.client("b").generate(token_ids=PROMPT, max_tokens=900, **GREEDY)
        assert not answer.done()
    assert list((await answer).token_ids) == expected_tokens(PROMPT, 900)


async def test_a_fault_in_writing_one_answer_ends_no_other_on_its_worker(start):
    system = await start(model_free_step_seconds=0.001)
    faulty, other = SlowOutlet(), SlowOutlet()
    faulty.send = lambda message: 1 / 0
    other.is_reading.set()
    answer = asyncio.create_task(generate_into(other, system, "b", max_tokens=200))
    await eventually(lambda: other.sent)
    with pytest.raises(ZeroDivisionError):
        await generate_into(faulty, system, max_tokens=200)
    await answer
    assert await system.gateway.metric("prefixgate_resumed_requests_total") == 0
    await system.settled()


async def test_output_counts_against_the_token_rate_as_it_is_generated(start):
    system = await start(tenants={"a": {"tokens_per_minute_per_gateway": 1000}})
    client, started = system.client(), time.monotonic()

    async def long_answer():
        with contextlib.suppress(Error):
            await client.generate(token_ids=PROMPT, max_tokens=2000, **GREEDY)

    async with background(*(long_answer() for _ in range(4))):
        generated = await all_paused(system, 4)
        with pytest.raises(Error, match="tokens_per_minute_per_gateway"):
            await client.generate(token_ids=tokens(200, 2), max_tokens=2000)
        earned = (time.monotonic() - started) * 1000 / 60
        assert 1000 - 4 * B <= generated <= 1000 + earned + 4 * MIN_WINDOW_TOKENS
        await eventually(lambda: system.engine.stats.generated_tokens > generated)


async def test_a_refused_grpc_stream_gets_its_status_and_no_message(start):
    call = grpc_reader(await start(), token_ids=PROMPT, max_tokens=10**6)
    with pytest.raises(grpc.aio.AioRpcError, match="INVALID_ARGUMENT"):
        await call.read()
