"""A purge through one gateway, while another holds what the tenant sent before it."""

import asyncio
import contextlib
import signal

import grpc
import pytest

from prefixgate import Error
from prefixgate.internal.rpc import purge_lease
from prefixgate.internal.settings.gateway import GatewaySettings
from prefixgate.internal.v1 import purges_pb2
from tests.support.ports import free_port
from tests.support.process_system import Process
from tests.support.stores import written
from tests.support.system import GREEDY, cached, eventually, tokens

pytestmark = pytest.mark.usefixtures("dns")

TEXT = "The patient in bed four takes warfarin. " * 8  # long enough to be remembered


def remembered(gateway):
    return set(gateway.inner.memory._shelves)


class Link:
    """The network between one gateway and one worker, which can be cut."""

    def __init__(self, worker):
        self.port, self._target_port = free_port(), worker.settings.grpc_port
        self.address = f"127.0.0.1:{self.port}"
        self._writers = set()

    async def mend(self):
        self._server = await asyncio.start_server(self._carry, "127.0.0.1", self.port)

    async def cut(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _carry(self, from_gateway, to_gateway):
        async def copy(reader, writer):
            self._writers.add(writer)
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while data := await reader.read(65536):
                    writer.write(data)

        with contextlib.closing(to_gateway), contextlib.suppress(OSError):
            from_worker, to_worker = await asyncio.open_connection("127.0.0.1", self._target_port)
            await asyncio.gather(copy(from_gateway, to_worker), copy(from_worker, to_gateway))


async def add_gateway_behind_a_link(system):
    await (link := Link(system.workers[0])).mend()
    system.closing(link.cut)
    gateway = await system.add("gateways", worker_addresses=link.address)
    await system.serving(1)
    return gateway, link


@contextlib.asynccontextmanager
async def waiting_request(system, tenant="a", scope="", gateway=1):
    """Yields a request that has been tokenised, and reaches a worker only after the block."""
    index, is_waiting, go_on = system.cache_services[0].inner, asyncio.Event(), asyncio.Event()
    acquire = index.acquire

    async def hold(request, store_id):
        index.acquire = acquire
        is_waiting.set()
        await go_on.wait()
        return await acquire(request)

    index.acquire = hold
    client = system.client(tenant, gateway)
    request = asyncio.create_task(client.generate(TEXT, max_tokens=1, cache_scope=scope))
    await is_waiting.wait()
    try:
        yield request
    finally:
        go_on.set()
        await asyncio.wait([request])


@pytest.mark.slow
async def test_a_batch_that_waits_for_its_rate_leaves_nothing(folder_store, start):
    tenants = {
        "a": {"tokens_per_minute_per_gateway": 1000, "max_concurrent_requests_per_gateway": 1}
    }
    system = await start(gateways=2, **folder_store.settings(tenants=tenants, kv_blocks=400))
    prompts = [tokens(300, seed) for seed in range(3)]
    client = system.client(gateway=1)
    batch = asyncio.create_task(client.generate(prompts=prompts, max_tokens=500, **GREEDY))
    account = system.gateways[1].inner.access.accounts["a"]
    await eventually(lambda: folder_store.objects() and account.seconds_over_rate())

    await system.client().purge()
    with pytest.raises(Error, match="ABORTED"):
        await batch
    await written(system)
    assert (system.engine.kv.quotas.held("a"), folder_store.sizes()) == (0, {})


async def test_a_purge_ends_the_scopes_requests_on_other_gateways_and_no_others(start):
    system = await start(gateways=2, index_timeout_seconds=60)
    async with (
        waiting_request(system, "a", "alice") as of_alice,
        waiting_request(system, "a", "bob") as of_bob,
        waiting_request(system, "b", "alice") as of_b,
    ):
        assert remembered(system.gateways[1]) == {"a", "b"}
        await system.client().purge("alice")
        assert remembered(system.gateways[1]) == {"b"}
    assert of_alice.exception().code == grpc.StatusCode.ABORTED
    assert of_bob.result().token_ids and of_b.result().token_ids
    assert await system.client().purge("alice") == 0


@pytest.mark.slow
async def test_a_purge_waits_for_a_gateway_that_is_cut_off_briefly(start):
    system = await start(index_timeout_seconds=60)
    gateway, link = await add_gateway_behind_a_link(system)
    async with waiting_request(system) as request:
        await link.cut()
        purging = asyncio.create_task(system.client().purge())
        await asyncio.wait([purging], timeout=0.3)
        assert not purging.done()
        await link.mend()
        await purging
        assert not remembered(gateway)
    assert request.exception().code == grpc.StatusCode.ABORTED


@pytest.mark.slow
async def test_a_gateway_that_stays_cut_off_drops_all_before_a_purge_succeeds(start, monkeypatch):
    monkeypatch.setattr(purge_lease, "LEASE_SECONDS", 2)
    monkeypatch.setattr(purge_lease, "REPLAY_SECONDS", 0.5)  # So that it never hears of the purge.
    system = await start(index_timeout_seconds=60)
    gateway, link = await add_gateway_behind_a_link(system)
    async with waiting_request(system) as request:
        await link.cut()
        await system.client().purge()
        await eventually(lambda: not remembered(gateway))
        await link.mend()
        await system.serving(1)
    assert "lost contact with the workers" in request.exception().message
    assert system.engine.stats.computed_tokens == 0
    await eventually(lambda: works(system.client(gateway=1)))


async def works(client):
    with contextlib.suppress(Error):
        return await cached(client, tokens(5, 1)) == 0


@pytest.mark.slow
async def test_a_new_worker_tells_a_gateway_of_the_purges_before_they_met(start):
    system = await start(index_timeout_seconds=60)
    gateway, link = await add_gateway_behind_a_link(system)
    async with waiting_request(system) as request:
        await link.cut()
        await system.workers[0].stop()
        await system.serving(0)
        await system.workers[0].start()
        await eventually(lambda: system.gateway.inner.registry.num_serving)
        await system.client().purge()
        await link.mend()
        await system.serving(1)
        assert not remembered(gateway)
    assert request.exception().code == grpc.StatusCode.ABORTED


async def test_a_purge_spares_what_comes_after_it_and_awaits_no_stopped_gateway(start, monkeypatch):
    monkeypatch.setattr(purge_lease, "LEASE_SECONDS", 3600)
    monkeypatch.setattr("prefixgate_gateway.fleet.purge_follower._POLLS_PER_LEASE", 3600)
    system = await start(gateways=2, index_timeout_seconds=60)
    await system.gateways.pop().stop()
    await system.client().purge(timeout=30)

    follower = (await system.add("gateways")).inner._purge_follower
    await system.serving(1)
    assert not follower._applied, "it started after that purge"
    follower.apply([purge := purges_pb2.Purge(id=b"once", tenant="a")])
    async with waiting_request(system) as request:
        follower.apply([purge])  # as from a second worker that was out of reach
    assert request.result().token_ids


async def test_a_purge_fails_while_another_gateway_uses_a_worker_that_it_has_not_found(start):
    system = await start()
    unknown = await system.add("workers")
    both = ",".join(worker.address for worker in system.workers)
    gateway = await system.add("gateways", worker_addresses=both)
    await eventually(lambda: gateway.inner.registry.num_serving == 2)
    stranger = gateway.model.fleet.workers[unknown.address].id
    with pytest.raises(grpc.aio.AioRpcError, match=f"has not found: {stranger}"):
        await system.admin("PurgeTenantCache", tenant="a")
    await system.client(gateway=1).purge()


@pytest.mark.slow
async def test_a_frozen_gateway_runs_nothing_from_before_the_purge(start, group, monkeypatch):
    """Only the worker's lease is short, so the gateway wakes up believing that all is well."""
    system = await start()
    settings = system.settings_for(GatewaySettings, {"index_timeout_seconds": 60})
    system.gateways.append(frozen := Process(group, "gateway", settings))
    await frozen.ready()
    await eventually(lambda: works(system.client("b", gateway=1)))
    monkeypatch.setattr(purge_lease, "LEASE_SECONDS", 1.5)
    async with waiting_request(system) as request:
        frozen.signal(signal.SIGSTOP)
        await asyncio.sleep(1.2)  # Its open poll ends without the purge.
        await system.client().purge()
        asyncio.get_running_loop().call_later(0.3, frozen.signal, signal.SIGCONT)
    assert request.exception().code == grpc.StatusCode.ABORTED
    assert system.engine.kv.quotas.held("a") == 0
    assert await works(system.client(gateway=1))
