"""What a worker is sent, given what it declares, and what becomes of the ways it ends a run."""

import grpc
import httpx
import pytest

from prefixgate import Error
from prefixgate.internal.cache.hashing import pack_tokens
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_gateway.fleet import dispatch
from tests.support.fake_worker import CAPABILITIES, TOKEN, FakeWorker
from tests.support.system import B, auth, eventually, tokens

Code = grpc.StatusCode
PROMPT = tokens(2 * B + 1, 1)
GONE = Refusal(Kind.UNAVAILABLE, "gone")
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief. " * 10}
PUBLIC = [{"name": "brief", "messages": [SYSTEM_MESSAGE]}]
CHAT = [SYSTEM_MESSAGE, {"role": "user", "content": "Hello"}]


@pytest.fixture
async def start_with(start):
    async def start_with(*workers, serving=None, cache_services=0, **settings):
        system = await start(workers=0, gateways=0, cache_services=cache_services, **settings)
        for worker in workers:
            await worker.start(system)
            system.workers.append(worker)
        await system.add("gateways", worker_addresses=",".join(w.address for w in workers))
        await system.serving(len(workers) if serving is None else serving)
        return system

    return start_with


def without(capability, name="unable"):
    return FakeWorker(name, CAPABILITIES - {capability})


async def post(system):
    async with httpx.AsyncClient(headers=auth("a"), timeout=60, trust_env=False) as http:
        return await http.post(f"{system.http_url}/v1/completions", json={"prompt": PROMPT})


async def http_error(system):
    reply = await post(system)
    return reply.status_code, reply.json()["error"]["code"]


async def refusal_of(call):
    with pytest.raises(Error) as caught:
        await call
    return caught.value.code, caught.value.message


async def test_sampling_is_sent_as_one_message(start_with):
    system = await start_with(worker := FakeWorker("w", []))
    options = {"temperature": 0.5, "top_p": 0.25, "top_k": 3, "seed": 9}
    await system.client().generate(token_ids=PROMPT, **options)
    await system.client().generate(token_ids=PROMPT, seed=9, ignore_eos=True)
    given, defaults = worker.runs
    assert given.sampling == pb.Sampling(**options, stop_token_ids=[2])
    assert defaults.sampling == pb.Sampling(temperature=1, seed=9)


async def test_a_worker_that_gives_no_miss_reason_is_taken_not_to_know(start_with):
    system = await start_with(FakeWorker("w", []))
    assert (await system.client().generate(token_ids=PROMPT)).miss_reason == "unknown"


async def test_a_pin_goes_only_to_a_worker_that_can_pin(start_with):
    system = await start_with(
        without(pb.CAPABILITY_PIN), able := FakeWorker("able", [pb.CAPABILITY_PIN])
    )
    client = system.client()
    for seed in range(20):
        assert (await client.warm(token_ids=tokens(B, seed), pin_seconds=5)).worker_id == "able"
    await able.stop()
    await system.serving(1)
    assert await refusal_of(client.warm(token_ids=PROMPT, pin_seconds=5)) == (
        Code.FAILED_PRECONDITION,
        "no serving worker can honour pin_seconds. "
        "For vLLM, the remedy is to start it with `prefixgate-vllm serve`",
    )
    assert (await client.warm(token_ids=PROMPT)).worker_id == "unable"


@pytest.mark.parametrize(
    "quota",
    [
        {"reserved_tokens_per_worker": B},
        {"max_cached_tokens_per_worker": 0},
        {"idle_ttl_seconds": 60},
    ],
    ids=lambda quota: next(iter(quota)),
)
async def test_a_tenant_with_a_quota_is_refused_if_no_worker_keeps_quotas(start_with, quota):
    system = await start_with(
        worker := without(pb.CAPABILITY_QUOTAS), tenants={"a": quota, "b": {}}
    )
    code, message = await refusal_of(system.client().generate(token_ids=PROMPT))
    assert (code, "reservation, ceiling or idle TTL" in message) == (Code.FAILED_PRECONDITION, True)
    assert await http_error(system) == (503, "no_able_worker")
    await system.client("b").generate(token_ids=PROMPT)
    assert [run.tenant for run in worker.runs] == ["b"]


async def test_an_answer_is_resumed_only_where_it_can_be_and_says_where_its_prompt_ended(
    start_with,
):
    able = FakeWorker("able", [pb.CAPABILITY_RESUME], num_tokens=2, refusal=GONE)
    unable = FakeWorker("unable", [], num_tokens=2, refusal=GONE)
    system = await start_with(able, unable)
    system.gateway.model.fleet.serving["able"].own_load += 10_000
    answer = await system.client().generate(token_ids=PROMPT, max_tokens=6)
    assert answer.token_ids == [TOKEN] * 6
    assert [run.resumed for run in unable.runs] == [False]
    last = able.runs[-1]
    assert last.token_ids == pack_tokens([*PROMPT, *[TOKEN] * 4])
    assert (last.num_prompt_tokens, last.max_tokens) == (len(PROMPT), 2)


async def test_an_answer_that_no_worker_can_resume_is_refused_by_name(start_with, monkeypatch):
    monkeypatch.setattr(dispatch, "_REPLACEMENT_WAIT_SECONDS", 0)
    system = await start_with(worker := FakeWorker("w", [], num_tokens=2, refusal=GONE))
    assert await refusal_of(system.client().generate(token_ids=PROMPT, max_tokens=6)) == (
        Code.FAILED_PRECONDITION,
        "no serving worker can resume another worker's answer",
    )
    assert len(worker.runs) == 1


async def test_public_prefixes_count_only_on_workers_that_hold_them(start_with):
    able, unable = FakeWorker("able", CAPABILITIES), without(pb.CAPABILITY_PUBLIC_PREFIXES)
    system = await start_with(able, unable, public_prefixes=PUBLIC)
    fleet, client = system.gateway.model.fleet, system.client()
    assert fleet.public_prefixes
    assert (await client.generate(messages=CHAT)).worker_id == "able"
    fleet.serving["able"].own_load += 10_000
    assert (await client.generate(messages=CHAT)).worker_id == "unable"
    assert (able.runs[0].num_public_blocks, unable.runs[0].num_public_blocks) == (6, 0)
    await able.stop()
    await eventually(lambda: not fleet.public_prefixes)


async def test_a_purge_erases_where_it_can_and_names_the_worker_that_cannot(start_with):
    able, unable = FakeWorker("able", CAPABILITIES), without(pb.CAPABILITY_ERASE)
    system = await start_with(able, unable, cache_services=1)
    code, told = await refusal_of(system.client().purge())
    assert (code, unable.address in told) == (Code.FAILED_PRECONDITION, False)
    assert (able.erasures, unable.erasures) == (["a"], [])
    with pytest.raises(grpc.aio.AioRpcError, match=f"unable at {unable.address} cannot erase"):
        await system.admin("PurgeTenantCache", tenant="a")


async def test_a_worker_with_another_tokenizer_is_described_by_its_model(start_with):
    other = FakeWorker("other", CAPABILITIES, tokenizer_fingerprint="another")
    system = await start_with(FakeWorker("same", CAPABILITIES), other, serving=1)
    worker = system.gateway.model.fleet.workers[other.address]
    await eventually(lambda: "another tokenizer, that of model-of-other" in str(worker.problem))


@pytest.mark.parametrize("count", [0, 3])
async def test_an_answer_that_its_worker_cuts_short_ends_with_length(start_with, count):
    workers = [FakeWorker(name, CAPABILITIES, num_tokens=count) for name in "xy"]
    system = await start_with(*workers)
    answer = await system.client().generate(token_ids=PROMPT, max_tokens=50)
    assert (answer.token_ids, answer.finish_reason) == ([TOKEN] * count, "length")
    body = (await post(system)).json()
    assert body["choices"][0]["finish_reason"] == "length"
    assert body["usage"]["completion_tokens"] == count
    assert sum(len(worker.runs) for worker in workers) == 2


async def test_an_answer_that_fits_on_no_worker_any_more_ends_with_length(start_with):
    too_large = Refusal(Kind.DOES_NOT_FIT, "in any words")
    workers = [FakeWorker(n, CAPABILITIES, num_tokens=2, refusal=too_large) for n in "xy"]
    answer = await (await start_with(*workers)).client().generate(token_ids=PROMPT, max_tokens=50)
    assert (answer.token_ids, answer.finish_reason) == ([TOKEN] * 4, "length")


@pytest.mark.parametrize(
    ("count", "refusal"),
    [(0, refusals.does_not_fit(9)), (2, Refusal(Kind.WORKER_FULL, "the queue is full"))],
    ids=["a prompt that does not fit", "a full queue"],
)
async def test_other_shortages_are_refusals(start_with, count, refusal):
    system = await start_with(FakeWorker("w", CAPABILITIES, num_tokens=count, refusal=refusal))
    call = system.client().generate(token_ids=PROMPT, max_tokens=50)
    assert await refusal_of(call) == (Code.RESOURCE_EXHAUSTED, refusal.message)


async def test_a_request_that_the_model_fails_on_is_not_tried_elsewhere(start_with):
    failed = refusals.model_failed()
    workers = [FakeWorker(name, CAPABILITIES, num_tokens=0, refusal=failed) for name in "xy"]
    system = await start_with(*workers)
    call = system.client().generate(token_ids=PROMPT)
    assert await refusal_of(call) == (Code.INTERNAL, failed.message)
    assert await http_error(system) == (500, "model_failed")
    assert sum(len(worker.runs) for worker in workers) == 2
    serving = system.gateway.model.fleet.serving
    assert {name: worker.load for name, worker in serving.items()} == {"x": 0, "y": 0}


async def test_a_workers_refusal_names_its_field_as_the_route_does(start_with):
    refusal = Refusal(Kind.INVALID, "must be below 9", field=("token_ids",))
    system = await start_with(FakeWorker("w", CAPABILITIES, num_tokens=0, refusal=refusal))
    call = system.client().generate(token_ids=PROMPT)
    assert await refusal_of(call) == (Code.INVALID_ARGUMENT, "token_ids must be below 9")
    error = (await post(system)).json()["error"]
    assert (error["param"], error["message"]) == ("prompt", "prompt must be below 9")


async def test_any_other_internal_error_is_the_workers_failure(start_with):
    broken = (Code.INTERNAL, refusals.model_failed().message)  # The words alone prove nothing.
    workers = [FakeWorker(name, CAPABILITIES, num_tokens=2, refusal=broken) for name in "xy"]
    answer = await (await start_with(*workers)).client().generate(token_ids=PROMPT, max_tokens=4)
    assert answer.token_ids == [TOKEN] * 4
    assert [len(worker.runs) for worker in workers] == [1, 1]
