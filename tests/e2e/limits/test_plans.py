"""A plan's rates, concurrency and longest answer, as callers of several gateways meet them."""

import asyncio
import re
import secrets
import time

import grpc
import httpx
import openai
import pytest

from prefixgate import Error
from prefixgate.internal.config.tenants import key_digest
from prefixgate.internal.v1 import limits_pb2
from prefixgate.internal.v1.cache_pb2 import AcquireRequest
from prefixgate_gateway.limits import fleet_limits
from prefixgate_worker.request import Request
from tests.support.readers import grpc_reader
from tests.support.system import (
    GREEDY,
    B,
    auth,
    cached,
    eventually,
    expected_tokens,
    key_of,
    reaches,
    tokens,
    write_tenants,
)

PROMPT = tokens(B + 4, 1)
REJECTIONS = "prefixgate_rejections_total"


@pytest.fixture
def name():
    """A new tenant's, since tests share a Redis, and a window lasts a minute."""
    return f"t{secrets.token_hex(8)}"


@pytest.fixture
def limited(start, name):
    async def limited(quota, gateways=1, **settings):
        system = await start(tenants={name: quota, "b": {}}, gateways=gateways, **settings)
        await eventually(
            lambda: all(g.inner.registry.num_gateways == gateways for g in system.gateways)
        )
        return system, [system.client(name, n) for n in range(gateways)]

    return limited


async def refusal(call):
    with pytest.raises(Error) as caught:
        await call
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    return caught.value


async def num_admitted(client, count, **request):
    calls = (cached(client, tokens(B + 4, n), **request) for n in range(count))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    for error in (each for each in outcomes if not isinstance(each, int)):
        assert error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    return sum(isinstance(each, int) for each in outcomes)


async def post(system, name, gateway=0, path="completions", **body):
    url = f"http://127.0.0.1:{system.gateways[gateway].settings.http_port}/v1/{path}"
    if path == "completions":
        body = {"prompt": PROMPT, "max_tokens": 4, **GREEDY} | body
    async with httpx.AsyncClient(headers=auth(name), timeout=60, trust_env=False) as http:
        return await http.post(url, json=body)


def rate_headers(reply):
    prefix = "x-ratelimit-"
    return {k.removeprefix(prefix): v for k, v in reply.headers.items() if k.startswith(prefix)}


def rates_of(system, name):
    gateway = system.gateway.inner
    return gateway.admission.rates_of(gateway.access.tenant(key_of(name)))


async def in_redis(system, name):
    """Returns the requests and tokens in the tenant's window, as another gateway finds them."""
    limits = limits_pb2.Limits(tenant=name, gateway_id="onlooker", tokens_per_minute=1)
    claim = limits_pb2.Claim(limits=limits, input_tokens=2, block_size=B, run_tokens=B)
    request = {"tenant": name, "candidates": [{"pool_id": "none"}], "claim": claim}
    [window] = (
        await system.cache_services[0].inner.acquire(AcquireRequest(**request))
    ).verdict.windows
    return window.requests, window.tokens


async def comes_to(system, name, requests, num_tokens):
    async def is_there():
        return await in_redis(system, name) == (requests, num_tokens)

    await eventually(is_there)


async def test_three_gateways_admit_one_minutes_requests_between_them(limited, name):
    system, clients = await limited({"requests_per_minute": 12}, gateways=3)
    assert sum(await asyncio.gather(*(num_admitted(client, 10) for client in clients))) == 12
    for client in clients:
        refused = await refusal(client.warm(token_ids=PROMPT))
        assert refused.message.startswith("your limit of 12 requests a minute")
        assert 0 < refused.retry_after <= 60
    counts = [await g.metric(REJECTIONS, reason="request_rate") for g in system.gateways]
    assert sum(counts) == 21
    assert await num_admitted(system.client("b"), 20) == 20


async def test_one_gateway_of_three_gets_the_whole_limit_also_of_inputs_without_blocks(limited):
    _, [client, *_] = await limited({"requests_per_minute": 9}, gateways=3)
    assert await num_admitted(client, 12, bypass_cache=True) == 9


async def test_cached_tokens_are_free_and_every_other_token_counts(limited, name):
    system, [one, other] = await limited({"tokens_per_minute": 500}, gateways=2)
    prompt = tokens(20 * B + 1, 2)
    assert await cached(one, prompt, max_tokens=40) == 0
    await system.settled()
    for client in (one, other) * 5:
        assert await cached(client, prompt, max_tokens=3) == 20 * B
    await comes_to(system, name, 11, len(prompt) + 40 + 10 * (1 + 3))

    refused = await refusal(cached(other, tokens(100, 3)))
    assert refused.message.startswith("your limit of 500 tokens a minute")
    assert await cached(other, tokens(98, 3)) == 0


async def test_an_input_above_the_limit_is_refused_for_good_until_enough_is_cached(limited, name):
    system, [client] = await limited({"tokens_per_minute": 400})
    prompt = tokens(30 * B, 2)
    refused = await refusal(cached(client, prompt))
    assert refused.message == (
        "this request can never fit your limit of 400 tokens a minute: "
        "480 of its input tokens are not cached. Send less at once"
    )
    assert refused.retry_after is None
    reply = await post(system, name, prompt=prompt)
    assert (reply.status_code, reply.headers["x-should-retry"]) == (429, "false")
    assert "retry-after" not in reply.headers

    await client.warm(token_ids=prompt[: 20 * B])
    await system.settled()
    refused = await refusal(cached(client, prompt))
    assert "leaves no room" in refused.message, "160 tokens would fit a later minute"


async def test_answers_pause_at_the_limit_and_go_on_when_it_is_raised(limited, name):
    system, clients = await limited({"tokens_per_minute": 2000}, gateways=2, kv_blocks=1024)
    prompts = [tokens(B + 4, n) for n in range(6)]
    answers = asyncio.gather(
        *(
            clients[n % 2].generate(token_ids=prompt, max_tokens=600, **GREEDY)
            for n, prompt in enumerate(prompts)
        )
    )

    async def all_wait():
        _, used = await in_redis(system, name)
        paused = [request.is_paused for request in system.engine.requests()]
        return len(paused) >= 3 and all(paused) and used >= 2000

    await eventually(all_wait)
    await asyncio.sleep(0.3)
    assert 1900 <= 6 * (B + 4) + system.engine.stats.generated_tokens <= 2040

    write_tenants(system.tenants_file, {name: {"tokens_per_minute": 100_000}})
    assert [a.token_ids for a in await answers] == [expected_tokens(p, 600) for p in prompts]
    await comes_to(system, name, 6, 6 * (B + 4 + 600))


async def test_output_that_was_reserved_and_not_generated_is_refunded(limited, name):
    system, [client] = await limited({"tokens_per_minute": 100_000})
    [*_, stop] = answer = expected_tokens(PROMPT, 3)
    done = await client.generate(
        token_ids=PROMPT, max_tokens=900, temperature=0, stop_token_ids=[stop]
    )
    assert done.token_ids == answer
    await comes_to(system, name, 1, len(PROMPT) + 3)


async def test_output_that_a_worker_cannot_pause_counts_as_it_is_generated(
    limited, name, monkeypatch
):
    monkeypatch.setattr(Request, "is_paused", False)  # as under a grammar on a stock vLLM
    system, [client] = await limited({"tokens_per_minute": 200}, kv_blocks=1024)
    answer = asyncio.create_task(client.generate(token_ids=PROMPT, max_tokens=900, **GREEDY))
    await comes_to(system, name, 1, len(PROMPT) + 900)
    assert (await answer).token_ids == expected_tokens(PROMPT, 900)
    [rate] = rates_of(system, name)
    assert rate.own.tokens == len(PROMPT) + 900


async def test_a_new_token_rate_leaves_out_what_a_running_answer_has_generated(limited, name):
    system, _ = await limited({"max_concurrent_requests": 2}, kv_blocks=1024)
    call = grpc_reader(system, name, token_ids=PROMPT, max_tokens=4000, **GREEDY)
    [job] = await eventually(lambda: system.gateway.inner.admission.jobs)
    await eventually(lambda: job.usage().completion_tokens >= 256)
    write_tenants(system.tenants_file, {name: {"tokens_per_minute": 100_000}})
    account = system.gateway.inner.access.accounts[name]
    await eventually(lambda: account.quota.tokens_per_minute)
    [permit] = system.gateway.inner._limits._permits
    permit.catch_up()
    call.cancel()
    await eventually(lambda: not system.gateway.inner.admission.jobs)
    [rate] = rates_of(system, name)
    assert rate.own.tokens <= job.usage().completion_tokens - 256


async def test_a_request_that_is_cancelled_during_its_claim_gets_its_tokens_back(
    limited, name, monkeypatch
):
    system, [client] = await limited({"tokens_per_minute": 1000})
    index, has_claimed = system.gateway.inner.index, asyncio.Event()

    async def never_answer(*args, acquire=index.acquire):
        await acquire(*args)
        has_claimed.set()
        await asyncio.Future()

    monkeypatch.setattr(index, "acquire", never_answer)
    request = asyncio.create_task(cached(client, tokens(900, 1)))
    await has_claimed.wait()
    assert await in_redis(system, name) == (1, 901)
    request.cancel()
    await comes_to(system, name, 1, 0)


async def test_a_refund_that_a_resync_includes_is_not_reported_again(limited, name, monkeypatch):
    monkeypatch.setattr(fleet_limits, "URGENT_GAP_SECONDS", 600)  # after the first report
    system, [client] = await limited({"tokens_per_minute": 100_000})
    limits, [stop] = system.gateway.inner._limits, expected_tokens(PROMPT, 1)
    request = {"token_ids": PROMPT, "bypass_cache": True, "temperature": 0}
    for count in (1, 2):
        await client.generate(**request, max_tokens=200, stop_token_ids=[stop])
        if count == 2:
            limits.resync(limits.limiter(name), has_failed=False)
        await comes_to(system, name, count, count * (len(PROMPT) + 1))
    await limits.finish()
    assert await in_redis(system, name) == (2, 2 * (len(PROMPT) + 1))


async def test_a_minute_without_requests_is_not_taken_for_a_flush(limited, name, monkeypatch):
    system, [client] = await limited({"requests_per_minute": 9})
    [rate] = rates_of(system, name)
    rate.own.add(time.monotonic() - 61, requests=1, tokens=5)
    resyncs = []
    monkeypatch.setattr(system.gateway.inner._limits, "resync", lambda *a, **_: resyncs.append(a))
    await cached(client, PROMPT)
    assert resyncs == []


async def test_limits_stay_shared_while_one_of_two_cache_services_is_dead(limited, name):
    system, _ = await limited({"requests_per_minute": 9}, cache_services=2)
    index, limits = system.gateway.inner.index, limits_pb2.Limits(tenant=name, gateway_id="g")

    async def report():
        [wait] = await index.report_use([limits_pb2.Report(limits=limits)], 30)
        return wait

    async def has_failed():
        return await report() < 0

    await system.cache_services[1].stop()
    await eventually(has_failed)
    await asyncio.sleep(1.1)  # The dead one is due for a trial call.
    assert [await report() for _ in range(4)] == [0] * 4


async def test_a_gateway_that_stops_frees_more_slots_than_one_batch_holds(
    limited, name, monkeypatch
):
    system, _ = await limited({"max_concurrent_requests": 3}, kv_blocks=1024)
    gateway = system.gateway.inner
    calls = [
        grpc_reader(system, name, token_ids=PROMPT, max_tokens=4000, **GREEDY) for _ in range(3)
    ]
    await eventually(lambda: sum(r.is_paused for r in system.engine.requests()) == 3)
    limiter = gateway._limits.limiter(name)
    monkeypatch.setattr(fleet_limits, "_REPORTS_AT_ONCE", 1)
    for permit in [*gateway._limits._permits]:
        gateway._limits.end(permit)
    await gateway._limits.finish()
    assert not gateway._limits._reporting
    await eventually(lambda: not limiter.ended_slots())
    for call in calls:
        call.cancel()


async def test_the_largest_limits_are_counted_exactly(limited, name):
    most = 2**53 - 1
    names = ("requests_per_minute", "tokens_per_minute", "max_concurrent_requests")
    system, _ = await limited(dict.fromkeys((*names, "max_output_tokens"), most), kv_blocks=1024)
    headers = rate_headers(await post(system, name, n=2, max_tokens=600))
    assert headers["remaining-requests"] == str(most - 1)
    assert headers["remaining-tokens"] == str(most - len(PROMPT) - 1200)
    await comes_to(system, name, 1, len(PROMPT) + 1200)


@pytest.mark.parametrize(
    ("quota", "message"),
    [
        ({"requests_per_minute": 1}, "your limit of 1 request a minute leaves no room for now."),
        ({"max_concurrent_requests": 1}, "your limit of 1 request at once is reached."),
    ],
)
async def test_a_limit_of_one_is_worded_in_the_singular(limited, name, quota, message):
    system, [client] = await limited(quota, kv_blocks=1024)
    call = grpc_reader(system, name, token_ids=PROMPT, max_tokens=4000, **GREEDY)
    await eventually(lambda: any(r.is_paused for r in system.engine.requests()))
    assert (await refusal(cached(client, PROMPT))).message.startswith(message)
    call.cancel()


async def test_several_answers_count_their_shared_input_once(limited, name):
    system, _ = await limited({"tokens_per_minute": 600, "max_concurrent_requests": 2})
    prompts = [tokens(20 * B, 1) + tokens(5, n) for n in range(4)]
    reply = await post(system, name, prompt=prompts[:1], n=5, max_tokens=20)
    assert len(reply.json()["choices"]) == 5
    await system.settled()
    await comes_to(system, name, 1, 20 * B + 5 + 5 * 20)
    reply = await post(system, name, prompt=prompts, max_tokens=2)
    assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 4 * 20 * B
    await comes_to(system, name, 2, 20 * B + 5 + 5 * 20 + 4 * (5 + 2))


async def test_requests_at_once_are_counted_over_all_gateways(limited, name):
    system, clients = await limited({"max_concurrent_requests": 2}, gateways=2, kv_blocks=1024)
    call = grpc_reader(system, name, token_ids=PROMPT, n=5, max_tokens=4000, **GREEDY)
    await eventually(lambda: sum(r.is_paused for r in system.engine.requests()) == 2)
    for client in clients:
        refused = await refusal(cached(client, PROMPT))
        assert refused.message.startswith("your limit of 2 requests at once")
    assert len([*system.engine.requests()]) == 2
    call.cancel()
    await eventually(lambda: not system.gateway.inner.admission.jobs)
    await eventually(lambda: num_admitted(clients[1], 1))


async def test_a_caller_that_has_seen_the_end_finds_its_slot_free(limited, monkeypatch):
    monkeypatch.setattr(fleet_limits, "URGENT_GAP_SECONDS", 60)  # No report tells Redis.
    _, [client] = await limited({"max_concurrent_requests": 1})
    for _ in range(20):
        await cached(client, PROMPT)


async def test_a_limit_above_a_gateways_default_can_be_reached_through_one_gateway(limited, name):
    system, _ = await limited({"max_concurrent_requests": 70})
    assert (
        system.gateway.inner.access.accounts[name].quota.max_concurrent_requests_per_gateway == 70
    )


async def test_a_key_narrows_the_rates_for_itself_alone(limited, name):
    keys = [
        {"id": "k1", "sha256": key_digest(key_of(name))},
        {"id": "k2", "sha256": key_digest(key_of("narrow")), "requests_per_minute": 3},
        {"id": "k3", "sha256": key_digest(key_of("wide")), "requests_per_minute": 1000},
    ]
    system, [client, _] = await limited({"requests_per_minute": 8, "keys": keys}, gateways=2)
    assert [await num_admitted(system.client("narrow", n), 2) for n in (0, 1)] == [2, 1]
    refused = await refusal(cached(system.client("narrow"), PROMPT))
    assert refused.message.startswith("this API key's limit of 3 requests a minute")
    assert await num_admitted(client, 2) == 2
    assert await num_admitted(system.client("wide"), 9) == 3
    headers = rate_headers(await post(system, "wide"))
    assert (headers["limit-requests"], headers["remaining-requests"]) == ("8", "0")


async def test_replies_say_what_is_left_of_the_limits(limited, name):
    system, _ = await limited({"requests_per_minute": 4, "tokens_per_minute": 9000}, gateways=2)
    first = rate_headers(await post(system, name))
    for unit in ("requests", "tokens"):
        assert re.fullmatch("(60|5[0-9])s", first.pop(f"reset-{unit}"))
    assert first == {
        "limit-requests": "4",
        "remaining-requests": "3",
        "limit-tokens": "9000",
        "remaining-tokens": str(9000 - 24),
    }
    streamed = rate_headers(await post(system, name, 1, prompt=tokens(10, 2), stream=True))
    assert (streamed["remaining-requests"], streamed["remaining-tokens"]) == ("2", str(9000 - 38))
    warmed = rate_headers(await post(system, name, path="cache/warm", token_ids=tokens(B, 3)))
    assert (warmed["remaining-requests"], warmed["remaining-tokens"]) == ("1", str(9000 - 54))
    assert rate_headers(await post(system, name, temperature=9))["remaining-requests"] == "1"
    assert rate_headers(await post(system, "b")) == {}

    await post(system, name)
    base_url = f"{system.http_url}/v1"
    async with openai.AsyncOpenAI(base_url=base_url, api_key=key_of(name), max_retries=0) as client:
        with pytest.raises(openai.RateLimitError) as caught:
            await client.responses.create(model="tiny", input="Hello")
    reply = caught.value.response
    assert caught.value.code == "rate_limit_exceeded"
    assert rate_headers(reply)["remaining-requests"] == "0"
    assert 0 < int(reply.headers["retry-after"]) <= 60


@pytest.mark.parametrize("asked", [{}, {"max_tokens": 10**9}, {"max_tokens": 99, "min_tokens": 50}])
async def test_a_longer_answer_is_cut_to_the_plans_longest(limited, asked):
    _, [client] = await limited({"max_output_tokens": 7})
    answer = await client.generate(token_ids=PROMPT, **GREEDY, **asked)
    assert (answer.token_ids, answer.finish_reason) == (expected_tokens(PROMPT, 7), "length")
    assert len((await client.generate(token_ids=PROMPT, max_tokens=3, **GREEDY)).token_ids) == 3


class TestWithoutRedis:
    @pytest.fixture
    def limited(self, limited, own_redis):
        return lambda *args, **more: limited(*args, redis_url=own_redis.url, **more)

    async def test_each_gateway_admits_its_part_and_redis_then_hears_of_it(
        self, limited, own_redis, name
    ):
        system, clients = await limited({"requests_per_minute": 12}, gateways=3)
        assert await num_admitted(clients[0], 6) == 6
        own_redis.master().kill()
        assert [await num_admitted(client, 9) for client in clients[:2]] == [4, 4]
        assert await system.gateway.metric("prefixgate_unshared_limits") == 1

        own_redis.master().start()
        for gateway in system.gateways:
            await reaches(gateway, 0, "prefixgate_unshared_limits")
        assert (await in_redis(system, name))[0] == 14
        assert await num_admitted(clients[2], 3) == 0

    async def test_a_request_that_spans_the_return_of_redis_does_not_start_another_outage(
        self, limited, own_redis, name, monkeypatch
    ):
        system, [client] = await limited({"requests_per_minute": 12})
        index, limiter = system.gateway.inner.index, system.gateway.inner._limits.limiter(name)
        own_redis.master().kill()
        await cached(client, PROMPT)
        shared_afterwards = []

        async def answer_when_shared(*args, acquire=index.acquire):
            own_redis.master().start()
            await eventually(lambda: limiter.is_shared)
            reply = await acquire(*args)
            # By the loop's next turn, the request has been admitted.
            asyncio.get_running_loop().call_soon(
                lambda: shared_afterwards.append(limiter.is_shared)
            )
            return reply

        monkeypatch.setattr(index, "acquire", answer_when_shared)
        await cached(client, tokens(len(PROMPT), 2))
        assert shared_afterwards == [True]
        await comes_to(system, name, 2, 2 * len(PROMPT))

    async def test_what_a_frozen_redis_runs_late_is_not_counted_twice(
        self, limited, own_redis, name
    ):
        system, [client] = await limited({"tokens_per_minute": 9000}, index_timeout_seconds=0.25)
        await cached(client, tokens(50, 1))
        own_redis.master().freeze()
        await cached(client, tokens(30, 2), max_tokens=400)
        own_redis.master().thaw()
        await reaches(system.gateway, 0, "prefixgate_unshared_limits")
        await comes_to(system, name, 2, 51 + 430)

    async def test_a_gateway_fills_in_what_a_flush_lost(self, limited, own_redis, name):
        system, [one, other] = await limited({"requests_per_minute": 10}, gateways=2)
        assert await num_admitted(one, 7) == 7
        own_redis.master().client.flushall()
        assert await num_admitted(one, 1) == 1
        await comes_to(system, name, 8, 8 * (B + 4))
        assert await num_admitted(other, 5) == 2

    async def test_a_conversation_above_a_gateways_part_goes_on(self, limited, own_redis):
        _, [client, _] = await limited({"tokens_per_minute": 1000}, gateways=2)
        chat = tokens(40 * B, 1)
        await cached(client, chat)
        own_redis.master().kill()
        assert await cached(client, chat + tokens(50, 2)) == 40 * B
        assert await cached(client, chat[: 30 * B] + tokens(50, 3)) == 30 * B
        await refusal(cached(client, tokens(40 * B, 4)))

    async def test_a_purged_prompt_is_no_longer_taken_for_cached(self, limited, own_redis):
        _, [client, _] = await limited({"tokens_per_minute": 1000}, gateways=2)
        await cached(client, chat := tokens(40 * B, 1))
        await client.purge()
        own_redis.master().kill()
        await refusal(cached(client, chat))

    async def test_each_gateway_runs_its_part_of_the_requests_at_once(
        self, limited, own_redis, name
    ):
        quota = {"max_concurrent_requests": 4}
        system, [one, other] = await limited(quota, gateways=2, kv_blocks=1024)
        own_redis.master().kill()
        call = grpc_reader(system, name, token_ids=PROMPT, n=5, max_tokens=4000, **GREEDY)
        await eventually(lambda: sum(r.is_paused for r in system.engine.requests()) == 2)
        await refusal(cached(one, PROMPT))
        await cached(other, PROMPT)
        call.cancel()
        await eventually(lambda: num_admitted(one, 1))
