"""What the fleet's tests ask of a system that runs in their own process."""

from prefixgate.internal.cache.hashing import chain, namespace_key, pack_tokens
from tests.support.load import ask
from tests.support.system import B, eventually
from tests.support.trees import Pool

STEPPED = {"model_free_step_seconds": 0.001}  # Gives a worker the model thread that a Gate needs.


def chain_of(system, tenant, token_ids):
    secret, model = system.settings["secret"].encode(), system.settings["model_name"]
    return chain(namespace_key(secret, tenant, "", model, B), pack_tokens(token_ids), B)


def id_of(system, worker):
    return system.gateway.model.fleet.workers[worker.address].id


def tree_of(system, tenant="a"):
    """The first worker's entries in the index."""
    return Pool(system.cache_services[0].inner, tenant, id_of(system, system.workers[0]))


async def busy_worker(system):
    return await eventually(lambda: next((w for w in system.workers if w.engine.requests()), None))


async def cached(client, token_ids):
    return (await ask(client, token_ids)).usage.cached_tokens


async def faults(system):
    """Leaked blocks, stale entries and stale leases."""
    check = await system.admin("CheckIndex")
    counts = (check.leaked_blocks, check.stale_entries, check.stale_leases)
    assert check.clean == (counts == (0, 0, 0))
    return counts


async def hits_are_planned(system, client, token_ids):
    def planned():
        return sum(worker.engine.stats.reused_blocks["planned"] for worker in system.workers)

    before = planned()
    await ask(client, token_ids)
    return planned() - before == (len(token_ids) - 1) // B
