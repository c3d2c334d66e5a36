"""What is particular to serving through a stock vLLM: its limits, its events and its queue."""

import asyncio
import json

import grpc
import pytest
from structlog.testing import capture_logs

from prefixgate import Error
from prefixgate_gateway.fleet import attempt, dispatch
from prefixgate_worker.vllm.stock import relay
from tests.support.cli import run_against
from tests.support.readers import grpc_reader
from tests.support.system import GREEDY, B, eventually, key_of, reaches, tokens

pytestmark = pytest.mark.slow

Code = grpc.StatusCode
PROMPT = tokens(3 * B + 1, 0)
RESETS = "prefixgate_worker_vllm_resets_total"
GENERATED = "vllm:generation_tokens_total"


@pytest.fixture
async def vllm(vllm_proxy):
    return await vllm_proxy()


@pytest.fixture
def serve(vllm, start):
    return lambda **settings: start(**vllm.settings | settings)


async def ask(client, token_ids=PROMPT, **options):
    return await client.generate(
        token_ids=token_ids, **{"max_tokens": 1, "temperature": 0} | options
    )


async def held(system):
    await system.settled()
    return (await system.client().cache_status()).held_tokens // B


async def refused(call, code, cause):
    with pytest.raises(Error, match=cause) as caught:
        await call
    assert caught.value.code == code


async def test_what_vllm_cannot_do_is_refused_by_name(start_vllm, start):
    vllm = await start_vllm("--structured-outputs-config", '{"backend": "outlines"}', plugin=False)
    public = [{"name": "brief", "messages": [{"role": "system", "content": "Be brief. " * 9}]}]
    with capture_logs() as logs:
        tenants = {"a": {}, "b": {"idle_ttl_seconds": 60}}
        system = await start(**vllm.settings, tenants=tenants, public_prefixes=public)
    said = " ".join(log.get("error", "") for log in logs)
    assert "--structured-outputs-config" in said and "'brief': no serving worker can share" in said
    assert await system.gateway.metric("prefixgate_empty_public_prefixes") == 1

    client, unable, invalid = system.client(), Code.FAILED_PRECONDITION, Code.INVALID_ARGUMENT
    await refused(client.warm(token_ids=PROMPT, pin_seconds=5), unable, "pin_seconds")
    await refused(ask(system.client("b")), unable, "reservation, ceiling or idle TTL")
    await refused(ask(client, response_format={"type": "json_object"}), unable, "schema")
    await refused(ask(client, stop_token_ids=range(200)), invalid, "vLLM takes at most 120")
    await ask(client)
    await refused(client.purge(), unable, "cannot erase.*tell the service's operator")
    with pytest.raises(grpc.aio.AioRpcError, match="--purge-without-erasing"):
        await system.admin("PurgeTenantCache", tenant="a")
    assert (await ask(client)).usage.cached_tokens == 0


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (400, Code.INVALID_ARGUMENT, r"vLLM refuses the request: no, \.\.\.$"),
        (500, Code.INTERNAL, "the model failed"),
    ],
)
async def test_an_error_of_one_request_is_neither_tried_again_nor_metered(
    serve, vllm, monkeypatch, status, code, cause
):
    monkeypatch.setattr(relay, "REFUSAL_SECONDS", 60)
    system = await serve()
    vllm.stream_error, num_sent = status, len(vllm.bodies)
    await refused(ask(system.client(), tokens(500, 1)), code, cause)
    assert len(vllm.bodies) == num_sent + 1
    assert await system.gateway.metric("prefixgate_prompt_tokens_total") == 0


async def test_the_operator_may_accept_a_tenant_whose_quotas_are_not_kept(serve):
    system = await serve(tenants={"a": {"idle_ttl_seconds": 60}}, route_without_quotas=True)
    assert (await ask(system.client())).usage.completion_tokens == 1


async def test_a_schema_reaches_vllm_as_a_grammar(serve, vllm):
    await ask((await serve()).client(), response_format={"type": "json_object"})
    assert "%json" in vllm.bodies[-1]["structured_outputs"]["grammar"]


async def test_vllm_learns_no_tenant_and_the_log_no_salt(serve, vllm):
    system = await serve(tenants={"acme": {}})
    with capture_logs() as logs:
        await ask(system.client("acme"), cache_scope="alice")
    assert not [word for word in ("acme", "alice") if word in json.dumps(vllm.bodies)]
    assert logs and vllm.bodies[-1]["cache_salt"] not in repr(logs)


async def test_after_a_gap_it_forgets_and_then_learns_what_vllm_still_holds(serve, vllm):
    system = await serve()
    client = system.client()
    await ask(client)
    vllm.loses_events = True
    await ask(system.client("b"), tokens(B, 1))
    vllm.loses_events = False
    await ask(system.client("b"), tokens(B, 2))
    assert await system.workers[0].metric(RESETS, cause="gap") == 1
    assert await held(system) == 0

    answer = await ask(client)  # It expects a miss, and vLLM's count corrects that.
    assert (answer.usage.cached_tokens, answer.miss_reason) == (3 * B, "none")
    assert await held(system) == 3
    await reaches(system.gateway, 3 * B, "prefixgate_cached_tokens_total", tenant="a")
    for seed in range(3):  # The blocks that it has learnt of leave when vLLM drops them.
        await ask(system.client("b"), tokens(60 * B, seed))
    assert await held(system) == 0


async def test_an_unreadable_message_counts_as_a_gap(serve, vllm):
    system = await serve()
    await ask(system.client())
    vllm.publisher.send_multipart([b"", b"\0" * 8, b"\xc1"])
    await reaches(system.workers[0], 1, RESETS, cause="gap")
    await ask(system.client())
    assert await held(system) == 3


@pytest.mark.parametrize("cause", ["cleared", "away"])
async def test_a_cleared_cache_and_a_restart_empty_the_index(start_vllm, start, cause):
    vllm = await start_vllm(plugin=False)
    system = await start(**vllm.settings)
    await ask(system.client())
    if cause == "cleared":
        await vllm.clear_cache()
        await ask(system.client("b"))  # vLLM says so with its next step.
    else:
        await vllm.kill()
        await system.serving(0)
        await vllm.start()
        await system.serving(1)
    assert await system.workers[0].metric(RESETS, cause=cause) == 1
    assert await held(system) == 0
    answer = await ask(system.client())
    assert (answer.usage.cached_tokens, answer.miss_reason) == (0, "evicted")
    assert await held(system) == 3


async def test_without_events_it_guesses_and_vllms_count_has_the_last_word(serve, vllm):
    system = await serve(vllm_events=None)
    await ask(system.client(), max_tokens=B, **GREEDY)
    await vllm.clear_cache()
    assert await held(system) == 4
    answer = await ask(system.client())
    assert (answer.usage.cached_tokens, answer.miss_reason) == (0, "evicted")


async def test_a_flood_queues_in_the_worker_and_a_quiet_tenant_goes_past_it(serve, vllm):
    system = await serve(step_tokens=256, max_waiting_requests=31)
    await ask(quiet := system.client("a"))
    vllm.prefills.clear()
    flood = [asyncio.create_task(ask(system.client("b"), tokens(300, n))) for n in range(32)]
    await reaches(system.workers[0], 31, "prefixgate_worker_requests", state="waiting")
    await refused(ask(system.client("b")), Code.RESOURCE_EXHAUSTED, "the queue is full")
    asking = asyncio.create_task(ask(quiet))
    await eventually(lambda: vllm.num_running == 2)
    assert vllm.bodies[-1]["prompt"] == PROMPT
    for task in flood[::2]:
        task.cancel()
    vllm.prefills.set()
    await asyncio.gather(asking, *flood[1::2])
    await system.settled()


async def test_a_prompt_that_is_cancelled_in_vllm_is_still_counted(serve, vllm):
    system = await serve()
    vllm.prefills.clear()
    asking = asyncio.create_task(ask(system.client(), tokens(500, 1)))
    jobs = system.gateway.inner.admission.jobs
    await eventually(lambda: any(answer.worker_id for job in jobs for answer in job.answers))
    asking.cancel()
    await reaches(system.gateway, 500, "prefixgate_prompt_tokens_total", tenant="a")
    await eventually(lambda: not vllm.num_running)


@pytest.mark.parametrize("penalty", [0, 1])
async def test_a_begun_answer_goes_on_elsewhere_unless_that_would_change_its_rules(
    vllm_proxy, start, monkeypatch, penalty
):
    monkeypatch.setattr(dispatch, "_REPLACEMENT_WAIT_SECONDS", 0)
    servers = [await vllm_proxy(), await vllm_proxy()]
    system = await start(**servers[0].settings, gateways=0)
    await system.add("workers", **servers[1].settings)
    await system.add("gateways", worker_addresses=",".join(w.address for w in system.workers))
    await system.serving(2)
    options = {"max_tokens": 100, "min_tokens": 99, "presence_penalty": penalty}
    options |= {"temperature": 1, "top_k": 1, "seed": 1}
    whole = await ask(system.client(), **options)
    for each in servers:
        each.chunk_seconds = 0.02
    asking = asyncio.create_task(ask(system.client(), **options))
    jobs = system.gateway.inner.admission.jobs
    await eventually(lambda: any(answer.generated for job in jobs for answer in job.answers))
    survivor, victim = sorted(servers, key=lambda each: each.num_running)
    await victim.kill()
    if penalty:
        await refused(asking, Code.FAILED_PRECONDITION, "can resume another worker's answer")
        return
    assert (await asking).token_ids == whole.token_ids
    body = survivor.bodies[-1]
    num_said = len(body["prompt"]) - len(PROMPT)
    assert (body["max_tokens"], body["min_tokens"]) == (100 - num_said, 99 - num_said)
    assert body["seed"] == victim.bodies[-1]["seed"]


async def test_the_audit_finds_no_signal_across_tenants(start_vllm, start):
    system = await start(**(await start_vllm(plugin=False)).settings)
    options = ("audit", "--other-api-key", key_of("b"), "--json")
    result = await run_against(system, key_of("a"), *options)
    report = json.loads(result.stdout)
    print(report)
    assert (result.returncode, report["result"]) == (0, "pass")
    assert [arm["hits"] for arm in report["arms"].values()] == [40, 0, 0, 0]


async def test_a_paused_answer_leaves_vllm_and_comes_back_when_its_caller_reads(
    serve, vllm, monkeypatch
):
    monkeypatch.setattr(relay, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(attempt, "MAX_WINDOW_TOKENS", 16)
    system, options = await serve(), {"token_ids": PROMPT, "max_tokens": 300, **GREEDY}
    whole = await system.client("b").generate(**options)
    before = await vllm.metric(GENERATED)

    async def has_left():
        is_running = await vllm.metric("vllm:num_requests_running")
        return not is_running and await vllm.metric(GENERATED) > before

    call = grpc_reader(system, **options)
    await eventually(has_left)
    assert await vllm.metric(GENERATED) - before < 200
    messages = [message async for message in call]
    assert [token for each in messages for token in each.token_ids] == whole.token_ids
    usage, last = messages[-1].usage, vllm.bodies[-1]
    assert (usage.prompt_tokens, usage.cached_tokens) == (len(PROMPT), 0)
    assert len(PROMPT) < len(last["prompt"]) == len(PROMPT) + 300 - last["max_tokens"]


async def test_an_answer_that_cannot_pause_counts_against_the_rate_while_nobody_reads(serve):
    system = await serve(tenants={"a": {"tokens_per_minute_per_gateway": 60}})
    options = {"max_tokens": 900, "ignore_eos": True, "presence_penalty": 0.1}
    grpc_reader(system, token_ids=PROMPT, **options)
    account = system.gateway.inner.access.accounts["a"]
    await eventually(lambda: account.seconds_over_rate() > 740, 100)  # 800 tokens
