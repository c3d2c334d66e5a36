"""A deleted tenant is erased wherever it is, and no other is."""

import asyncio

import pytest

from prefixgate import Deletion, Error
from prefixgate.internal.config import quotas
from prefixgate.internal.config.full_names import id_of
from prefixgate.internal.config.quotas import Quota
from prefixgate.internal.rpc import discovery
from prefixgate_gateway.database import directory
from tests.support.admin import Admin, client_with, fails, refusal, sign_up, total, works
from tests.support.redis_servers import Proxy
from tests.support.stores import WHOLE, only_in_store, reuse, written
from tests.support.system import GREEDY, B, cached, eventually, reaches, tokens

PENDING = "prefixgate_pending_erasures"
SHORT = tokens(3 * B + 1, 1)
slow = pytest.mark.slow


def held(worker, tenant):
    return worker.engine.kv.quotas.held(tenant)


async def test_it_is_erased_everywhere_and_its_name_inherits_nothing(serve, folder_store):
    system = await serve(**folder_store.settings())
    admin = Admin(system)
    (old, client), (other, neighbour) = await sign_up(system), await sign_up(system, "globex")
    await reuse(neighbour)
    await only_in_store(system)
    await reuse(client)
    await written(system)
    assert held(system.workers[0], old) and len(folder_store.objects(old)) == 3
    kept = folder_store.objects(other) | folder_store.secrets(other)

    assert await admin.delete_tenant("acme") == Deletion(erased=True, problem="")
    assert not held(system.workers[0], old) and set(folder_store.sizes()) == kept
    assert await fails(client) and "NOT_FOUND" in await refusal(admin.get_tenant("acme"))
    assert (await admin.delete_tenant("acme")).erased

    new, heir = await sign_up(system)
    assert new != old and await fails(client)
    assert (await heir.cache_status()).prompt_tokens == 0
    assert await reuse(heir) == (0, 0)
    assert (await admin.delete_tenant("acme", tenant_id=id_of(old))).erased  # a late retry
    assert (await reuse(heir))[0] == WHOLE
    assert (await reuse(neighbour))[0] == WHOLE
    assert total(await admin.usage("acme"))["requests"] == 2
    assert total(await admin.usage(tenant_id=id_of(old)))["requests"] == 1
    own = await Admin(system, key=(await admin.create_key("acme")).secret).usage()
    assert {row.tenant_id for row in own} == {id_of(new)}


@slow
async def test_a_worker_that_was_away_erases_it_on_return_even_after_a_gateway_restart(
    serve, folder_store
):
    system = await serve(gateways=0, **folder_store.settings())
    [worker] = system.workers
    async with Proxy(worker.settings.grpc_port) as link:
        await system.add("gateways", worker_addresses=f"127.0.0.1:{link.port}")
        await system.serving(1)
        tenant, client = await sign_up(system)
        await reuse(client)
        await written(system)
    await system.serving(0)

    deletion = await Admin(system).delete_tenant("acme")
    assert not deletion.erased and f"127.0.0.1:{link.port}" in deletion.problem
    assert await fails(client) and held(worker, tenant)
    await system.gateway.stop()
    await system.gateway.start()
    assert await system.gateway.metric(PENDING) == 1
    _, heir = await sign_up(system)

    async with link:
        await eventually(lambda: not held(worker, tenant))
        await eventually(lambda: not system.gateway.inner.database.directory.unerased, 30)
        assert await system.gateway.metric(PENDING) == 0 and not folder_store.sizes()
        assert await reuse(heir) == (0, 0)


@slow
async def test_a_worker_that_no_gateway_knew_of_erases_it_too(serve, monkeypatch):
    system = await serve(workers=2, gateways=0)
    listed = [system.workers[0].address]
    monkeypatch.setattr(discovery, "POLL_SECONDS", 0.05)
    resolve = discovery.resolve
    monkeypatch.setattr(discovery, "resolve", lambda h, p: listed if h == "w" else resolve(h, p))
    await system.add("gateways", worker_addresses="w:1")
    await system.serving(1)
    tenant, client = await sign_up(system)
    await cached(client, SHORT)
    await system.gateway.stop()
    listed[:] = [system.workers[1].address]
    await system.gateway.start()
    await system.serving(1)
    assert (await Admin(system).delete_tenant("acme")).erased
    assert held(system.workers[0], tenant) == 3

    listed.append(system.workers[0].address)
    await eventually(lambda: not held(system.workers[0], tenant))


@slow
async def test_what_reaches_the_store_after_the_erasure_goes_too(serve, folder_store, list_every):
    list_every(0.3)
    system = await serve(**folder_store.settings())
    tenant, client = await sign_up(system)
    await reuse(client)
    await written(system)
    late = folder_store.read(folder_store.sizes())
    await Admin(system).delete_tenant("acme")
    folder_store.write(late)
    assert folder_store.objects(tenant)
    await eventually(lambda: not folder_store.objects(tenant))


@slow
async def test_a_gateway_that_has_not_heard_can_neither_go_on_nor_cache_again(serve, monkeypatch):
    monkeypatch.setattr(directory, "POLL_SECONDS", 3600)
    system = await serve(gateways=2, model_free_step_seconds=0.001)
    tenant, _ = await sign_up(system)
    behind = client_with(system, (await Admin(system, 1).create_key("acme")).secret, 1)
    stream = behind.stream(token_ids=SHORT, max_tokens=4000, **GREEDY)
    await anext(stream)
    assert (await Admin(system).delete_tenant("acme")).erased
    with pytest.raises(Error, match="ABORTED"):
        async for _ in stream:
            pass
    assert await works(behind) and "ABORTED" in await refusal(cached(behind, SHORT))
    assert not held(system.workers[0], tenant)


@slow
async def test_through_vllm_it_stays_pending_unless_forgetting_is_accepted(serve, stock_vllm):
    system = await serve(**stock_vllm.settings)
    tenant, client = await sign_up(system)
    await client.generate(token_ids=tokens(B + 1, 1), max_tokens=1)
    await eventually(lambda: tenant in system.outbox.holders())
    assert "--purge-without-erasing" in (await Admin(system).delete_tenant("acme")).problem
    await eventually(lambda: tenant not in system.outbox.holders())
    await system.add("gateways", purge_without_erasing=True)
    await reaches(system.gateway, 0, PENDING)


@slow
@pytest.mark.parametrize("fate", ["emptied", "restored"])
async def test_an_empty_or_restored_database_purges_nobody(
    serve, database, folder_store, list_every, monkeypatch, fate
):
    list_every(0.3)
    monkeypatch.setattr(quotas, "_NOT_IN_THE_FILE", Quota(idle_ttl_seconds=0.1))
    system = await serve(**folder_store.settings())
    await sign_up(system, "early")
    backup = database.dump()
    tenant, client = await sign_up(system)
    await reuse(client)
    await written(system)
    files, latest = folder_store.sizes(), database.dump()

    if fate == "emptied":
        database.empty()
        await reaches(system.gateway, 1, "prefixgate_database_away")
        assert await works(client) and not database.tables()
        await system.add("gateways")  # It makes the tables again.
    else:
        database.restore(backup)
    await eventually(lambda: fails(client))
    await system.cache_services[0].stop()
    await system.cache_services[0].start()  # It has now never heard of the tenant.
    for name in "wxyz":  # The revisions pass those of before.
        await Admin(system).create_tenant(name)
    await asyncio.sleep(1.5)
    assert folder_store.sizes() == files and held(system.workers[0], tenant) == WHOLE // B

    database.restore(latest)
    await eventually(lambda: works(client))
    assert [t.name for t in await Admin(system).list_tenants()] == ["a", "acme", "b", "early"]
    assert await reuse(client) == (WHOLE, 0)

    database.restore(backup)
    await eventually(lambda: fails(client))
    assert (await system.admin("PurgeTenantCache", tenant=tenant)).purged_tokens == WHOLE
    assert not folder_store.sizes()


@slow
async def test_the_store_keeps_its_weight_and_its_idle_ttl(serve, folder_store):
    system = await serve(**folder_store.settings())
    (light, one), (heavy, other) = await sign_up(system), await sign_up(system, "globex", weight=3)
    for client in (one, other):
        await reuse(client)
        await written(system)
    [cache] = system.cache_services
    await cache.stop()
    await cache.start()
    whole = cache.settings.kv_store_bytes
    await reaches(cache, whole * 3 // 4, "prefixgate_tenant_store_share_bytes", tenant="globex")
    await Admin(system).update_tenant("acme", idle_ttl_seconds=0.2)
    await eventually(lambda: not folder_store.objects(light))
    assert len(folder_store.objects(heavy)) == 3
