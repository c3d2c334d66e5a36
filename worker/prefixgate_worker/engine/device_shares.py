"""Divides the device among the running tenants by weight, when host memory extends the pool."""

from collections import Counter

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate_worker.kv.manager import KVManager
from prefixgate_worker.policy.preemption import Verdict, choose_victim
from prefixgate_worker.request import Request, State


def device_excess(kv: KVManager, demand: Counter[str]) -> dict[str, float]:
    """Returns by how many blocks each tenant's `demand` exceeds its share of the device."""
    weights = {tenant: kv.quotas.weight(tenant) for tenant in demand if tenant != PUBLIC}
    room, total = kv.block_map.num_on_device - demand[PUBLIC], sum(weights.values())
    return {tenant: demand[tenant] - room * weight / total for tenant, weight in weights.items()}


def make_room_on_device(
    kv: KVManager, request: Request, demand: Counter[str], running: list[Request]
) -> Verdict | Request:
    """Returns a request to preempt when `demand` exceeds the device, or else a verdict.

    The preempted request's full blocks stay cached, and can be swapped out to the host.
    """
    if request.num_blocks_needed + request.num_pages_needed > kv.block_map.num_on_device:
        return Verdict.NEVER_FITS
    excess = device_excess(kv, demand)
    borrowers = [each for each in running if excess.get(each.tenant, 0) > 0]
    may_preempt = excess.get(request.tenant, 0) <= 0 or request.state is State.RUNNING
    return (may_preempt and choose_victim(request, borrowers, excess)) or Verdict.WAIT
