"""What a gateway asks of the index and the workers about the store, and makes of their answers."""

import asyncio
import re

import grpc
import httpx
import pytest
import structlog

from prefixgate import Error
from prefixgate.internal.cache import hashing, scopes
from prefixgate.internal.cache.runs import RUN_TOKENS as RUN
from prefixgate.internal.cache.runs import runs_of
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.calls import abort
from prefixgate.internal.rpc.grpc_server import internal_server
from prefixgate.internal.rpc.multiplex import serve_multiplexed
from prefixgate.internal.rpc.protocol import PROTOCOL
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.settings.cache_service import CacheSettings
from prefixgate.internal.v1 import cache_pb2, cache_pb2_grpc
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.v1 import gateway_pb2 as public
from prefixgate_gateway.fleet import purger
from prefixgate_worker.elsewhere import corrected_miss_reason
from tests.support.fake_worker import CAPABILITIES, TOKEN, FakeWorker
from tests.support.system import B, auth, eventually, tokens, write_tenants

Code = grpc.StatusCode
PROMPT = tokens(2 * RUN + 5, 1)
SECRET = b"a-secret-for-tests"
STORE_AWAY = refusals.store_unavailable("s3://private-bucket refused")

pytestmark = pytest.mark.slow


class Index(cache_pb2_grpc.CacheServiceServicer):
    """Knows of no block, and of `stored_runs` of every chain. With None it has no store."""

    def __init__(self, stored_runs=0, refusal=None, *, frozen=False):
        self.acquires, self.erasures = [], []
        self._stored_runs, self._refusal, self._frozen = stored_runs, refusal, frozen

    async def start(self, system):
        settings = system.settings_for(CacheSettings, {})
        self.address = f"{settings.host}:{settings.grpc_port}"
        self._server = internal_server(settings)
        cache_pb2_grpc.add_CacheServiceServicer_to_server(self, self._server)
        serve_multiplexed(self._server, cache_pb2.AcquireRequest, self.Acquire)
        await self._server.start()

    async def stop(self):
        await self._server.stop(None)

    async def Acquire(self, request, context):
        self.acquires.append(request)
        counts = [] if self._stored_runs is None else [self._stored_runs] * len(request.run_chains)
        plans = [cache_pb2.Plan() for _ in request.candidates]
        return cache_pb2.AcquireResponse(
            plans=plans, stored_runs=counts, resumable_runs=counts, protocol=PROTOCOL
        )

    async def EraseObjects(self, request, context):
        self.erasures.append((request.tenant, request.scope_id))
        if self._frozen:
            await asyncio.Event().wait()
        if self._refusal:
            await abort(context, self._refusal)
        return cache_pb2.EraseObjectsResponse(protocol=PROTOCOL)


class Worker(FakeWorker):
    """Starts each run with the message `first`."""

    def __init__(self, name="w", fingerprint="f", *, is_slow=False, first=None, **others):
        store = pb.Store(fingerprint=fingerprint, is_slow=is_slow) if fingerprint else None
        super().__init__(name, CAPABILITIES, store=store, **others)
        self.first = {"miss_reason": public.MISS_REASON_NEW_CONTENT, **(first or {})}
        self.erase_refusal, self.watches = None, []
        self.may_run, self.may_speak = asyncio.Event(), asyncio.Event()
        self.may_run.set()
        self.may_speak.set()

    async def Watch(self, request, context):
        self.watches.append(request)
        await self.may_speak.wait()
        await super().Watch(request, context)

    async def Run(self, spec, context):
        self.runs.append(spec)
        await self.may_run.wait()
        end = {} if self._refusal else {"finish_reason": public.FINISH_REASON_LENGTH}
        made = [TOKEN] * min(1, spec.max_tokens)
        first = pb.RunResponse(token_ids=made, **self.first, **end)
        own, cached = first.miss_reason, first.cached_tokens
        first.miss_reason = corrected_miss_reason(own, cached, spec.elsewhere)
        await context.write(first)
        if self._refusal:
            await abort(context, self._refusal)

    async def Erase(self, request, context):
        reply = await super().Erase(request, context)
        if self.erase_refusal:
            await abort(context, self.erase_refusal)
        return reply


@pytest.fixture
async def start_with(start):
    async def start_with(indexes, *workers, **settings):
        system = await start(workers=0, gateways=0, cache_services=0, **settings)
        addresses = {}
        for name, services in (("cache_addresses", indexes), ("worker_addresses", workers)):
            for service in services:
                await service.start(system)
            addresses[name] = ",".join(service.address for service in services)
        system.cache_services += indexes
        system.workers += workers
        await system.add("gateways", **addresses)
        await system.serving(sum(worker.may_speak.is_set() for worker in workers))
        return system

    return start_with


def chain_of(spec, fingerprint="f"):
    """The names that a worker gives to the runs of its input."""
    num_public = spec.num_public_blocks
    hashes = hashing.chain_spans(
        hashing.request_spans(spec.namespace_key, num_public), spec.token_ids, B
    )
    return b"".join(run.name for run in runs_of(hashes[num_public:], num_public, B, fingerprint))


async def generate(system, token_ids=PROMPT, **options):
    return await system.client().generate(token_ids=token_ids, **{"max_tokens": 1} | options)


async def purge_problem(system):
    """As the log has it. The tenant is told of no host and no bucket."""
    with structlog.testing.capture_logs() as logs, pytest.raises(Error) as caught:
        await system.client().purge()
    assert caught.value.code == Code.UNAVAILABLE
    assert not re.search(r"\d|s3:", caught.value.message)
    [problem] = [each["error"] for each in logs if each["event"] == "purge incomplete"]
    return problem.removeprefix("the purge is incomplete; retry it. ")


async def test_a_chain_covers_every_full_block_and_may_be_empty(start_with):
    system = await start_with([index := Index()], worker := Worker())
    for length in (1, B, RUN - 1, RUN, RUN + 1, 2 * RUN):
        await generate(system, tokens(length, length))
        assert index.acquires[-1].run_chains == [chain_of(worker.runs[-1])]
        assert len(index.acquires[-1].run_chains[0]) == length // RUN * hashing.HASH_BYTES
        assert worker.runs[-1].HasField("stored_runs")
    await generate(system, bypass_cache=True)
    assert (len(index.acquires), worker.runs[-1].HasField("stored_runs")) == (6, False)


async def test_a_chain_goes_on_from_a_public_prefix_which_has_a_sealing_key(start_with):
    prefixes = [{"name": "long", "messages": [{"role": "system", "content": "x" * (RUN - B)}]}]
    system = await start_with([index := Index()], worker := Worker(), public_prefixes=prefixes)
    assert worker.watches[-1].public_sealing_key == hashing.namespace_key(
        SECRET, hashing.PUBLIC, "", "tiny", B
    )
    shared = list(hashing.unpack_tokens(system.gateway.model.fleet.public_prefixes[0]))
    assert len(shared) == RUN - B
    for num_own, num_runs in ((0, 0), (B, 1), (B + RUN, 2)):
        await generate(system, shared + tokens(num_own, 1))
        [chain] = index.acquires[-1].run_chains
        assert (chain, len(chain)) == (chain_of(worker.runs[-1]), num_runs * hashing.HASH_BYTES)


async def test_each_fingerprint_has_one_chain(start_with):
    workers = [Worker("x"), Worker("y"), Worker("z", "g"), Worker("plain", None)]
    await generate(await start_with([index := Index()], *workers))
    [spec] = [run for worker in workers for run in worker.runs]
    assert sorted(index.acquires[0].run_chains) == sorted(chain_of(spec, each) for each in "fg")


async def test_without_a_store_nothing_more_is_asked(start_with):
    system = await start_with([index := Index(2)], worker := Worker(fingerprint=None))
    for prompt in (PROMPT, PROMPT[:B]):
        await generate(system, prompt)
    assert [list(each.run_chains) for each in index.acquires] == [[]]
    assert not any(run.HasField("stored_runs") for run in worker.runs)


@pytest.mark.parametrize("unable", [{"fingerprint": None}, {"is_slow": True}], ids=["none", "slow"])
async def test_a_worker_that_would_load_is_worth_a_wait_and_books_only_the_rest(start_with, unable):
    system = await start_with([Index(2)], able := Worker("able"), Worker("unable", **unable))
    known = system.gateway.model.fleet.serving["able"]
    known.own_load = RUN
    able.may_run.clear()
    answer = asyncio.create_task(generate(system))
    await eventually(lambda: able.runs)
    assert (able.runs[0].stored_runs, known.load) == (2, RUN + 5 + 8)
    able.may_run.set()
    await answer
    known.own_load = 10 * RUN
    assert (await generate(system)).worker_id == "unable"


async def test_a_prefix_that_only_other_workers_could_load_is_not_new_content(start_with):
    system = await start_with([Index(2)], Worker("able"), Worker("plain", None))
    system.gateway.model.fleet.serving["able"].own_load = 10 * RUN
    answer = await generate(system)
    assert (answer.worker_id, answer.miss_reason) == ("plain", "not_loaded")


@pytest.mark.parametrize("is_away", [True, False], ids=["away", "without a store"])
async def test_if_the_index_says_nothing_of_the_store_a_miss_has_no_known_reason(
    start_with, is_away
):
    system = await start_with([index := Index(None)], worker := Worker())
    if is_away:
        await index.stop()
    with structlog.testing.capture_logs() as logs:
        answers = [await generate(system, prompt) for prompt in (PROMPT, PROMPT[: RUN - 1])]
    assert [answer.miss_reason for answer in answers] == ["unknown", "new_content"]
    assert not any(run.HasField("stored_runs") for run in worker.runs)
    assert [each["event"] for each in logs].count("store unused") == (0 if is_away else 1)


async def test_loaded_tokens_reach_every_api_the_log_and_the_metric(start_with):
    system = await start_with([Index(1)], Worker(first={"cached_tokens": 48, "loaded_tokens": 32}))
    with structlog.testing.capture_logs() as logs:
        assert (await generate(system, n=2)).usage.loaded_tokens == 32
    assert [each["loaded_tokens"] for each in logs if each["event"] == "generate"] == [32]
    assert (await system.client().warm(token_ids=PROMPT)).usage.loaded_tokens == 32
    async with httpx.AsyncClient(headers=auth("a"), timeout=60, trust_env=False) as http:

        async def usage(route, **body):
            return (await http.post(f"{system.http_url}/v1/{route}", json=body)).json()["usage"]

        usages = [
            (await usage("completions", prompt=PROMPT))["prompt_tokens_details"],
            (await usage("responses", input="Hello " * 20))["input_tokens_details"],
            await usage("cache/warm", prompt=PROMPT),
        ]
    assert [(each["cached_tokens"], each["loaded_tokens"]) for each in usages] == [(48, 32)] * 3
    assert await system.gateway.metric("prefixgate_loaded_tokens_total", tenant="a") == 3 * 32


async def test_what_a_second_worker_had_to_compute_was_not_loaded(start_with):
    gone, loaded = Refusal(Kind.UNAVAILABLE, "gone"), {"cached_tokens": RUN, "loaded_tokens": RUN}
    workers = Worker("x", first=loaded, refusal=gone), Worker("y", first={"cached_tokens": B})
    system = await start_with([Index(1)], *workers)
    system.gateway.model.fleet.serving["y"].own_load = 10 * RUN
    usage = (await generate(system, max_tokens=2)).usage
    assert (usage.cached_tokens, usage.loaded_tokens, usage.completion_tokens) == (B, B, 2)


async def test_a_purge_erases_objects_through_whichever_cache_service_can(start_with):
    stopping = Index(refusal=Refusal(Kind.UNAVAILABLE, "draining"))
    indexes = gone, _, able = Index(), stopping, Index()
    system = await start_with(indexes, Worker(), Worker("plain", None))
    await gone.stop()
    await system.client().purge("user")
    assert able.erasures == [("a", scopes.scope_id(SECRET, "a", "user"))]
    await able.stop()
    assert (await purge_problem(system)).startswith("Stored objects may be left: ")


async def test_removing_a_tenant_erases_its_objects(start_with):
    system = await start_with([index := Index()], Worker())
    write_tenants(system.tenants_file, {"a": {}})
    assert await eventually(lambda: index.erasures) == [("b", b"")]


async def test_only_the_log_says_where_the_store_that_failed_a_purge_is(start_with):
    system = await start_with([index := Index(refusal=STORE_AWAY)], worker := Worker())
    worker.erase_refusal = STORE_AWAY
    assert await purge_problem(system) == (
        f"Not confirmed by worker w at {worker.address} (UNAVAILABLE: {STORE_AWAY}). Stored "
        f"objects may be left: the cache service at {index.address} (UNAVAILABLE: {STORE_AWAY})"
    )


async def test_objects_are_erased_though_the_only_worker_with_a_store_is_gone(start_with):
    system = await start_with([index := Index()], worker := Worker())
    await worker.stop()
    await system.serving(0)
    assert (await purge_problem(system)).startswith("Not confirmed by worker w ")
    assert index.erasures == [("a", b"")]


async def test_a_cache_service_without_a_store_fails_a_purge_only_if_a_worker_has_one(start_with):
    no_store = Refusal(Kind.UNSUPPORTED, "no store")
    system = await start_with([index := Index(refusal=no_store)], Worker(fingerprint=None))
    await system.client().purge()
    await index.stop()
    assert (await purge_problem(system)).startswith("Stored objects may be left: ")
    assert "no store" in await purge_problem(await start_with([Index(refusal=no_store)], Worker()))


async def test_a_frozen_cache_service_fails_one_purge_and_not_its_retry(start_with, monkeypatch):
    indexes = [Index(frozen=True), Index(frozen=True)]
    system = await start_with(indexes, Worker())
    with monkeypatch.context() as patch:
        patch.setattr(purger, "STEP_SECONDS", 1)
        assert "DEADLINE_EXCEEDED" in await purge_problem(system)
    [unasked] = [index for index in indexes if not index.erasures]
    unasked._frozen = False
    await system.client().purge(timeout=10)


async def test_a_purge_waits_to_hear_whether_a_new_worker_has_a_store(start_with):
    (worker := Worker()).may_speak.clear()
    system = await start_with([index := Index()], worker)
    await eventually(lambda: worker.watches)
    purging = asyncio.create_task(system.client().purge())
    await asyncio.wait([purging], timeout=0.2)
    assert not index.erasures
    worker.may_speak.set()
    await purging
    assert index.erasures == [("a", b"")]


async def test_a_worker_that_has_not_been_heard_from_still_gets_a_purge(start_with, monkeypatch):
    monkeypatch.setattr(purger, "_INTRODUCTION_SECONDS", 0)
    (worker := Worker()).may_speak.clear()
    system = await start_with([Index()], worker)
    await eventually(lambda: worker.watches)
    assert "it has not said what it can erase" in await purge_problem(system)
    assert worker.erasures == ["a"]
