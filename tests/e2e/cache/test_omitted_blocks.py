"""A worker is not sent the tokens of blocks that it holds. `ask` checks every answer."""

import asyncio
import secrets

import pytest

from prefixgate.internal.cache import hashing
from prefixgate.internal.rpc.refusals import OMITTED, Refusal
from prefixgate.internal.v1.worker_pb2 import RunRequest
from prefixgate_gateway.fleet import dispatch
from prefixgate_worker.api.block_tokens import restore_omitted
from prefixgate_worker.policy.events import Cause
from tests.e2e.fleet.helpers import STEPPED
from tests.support.load import ask, stop_digests
from tests.support.system import B, eventually, tokens

HISTORY = tokens(80 * B, 1)
NEXT = HISTORY + tokens(B + 3, 2)


@pytest.fixture
def sent(monkeypatch):
    """The RunRequests of the test's gateways."""
    specs, attempt = [], dispatch.Attempt

    def recorded(caller, answer, route, spec):
        specs.append(spec)
        return attempt(caller, answer, route, spec)

    monkeypatch.setattr(dispatch, "Attempt", recorded)
    return specs


def num_tokens(specs):
    return [len(spec.token_ids) // hashing.TOKEN_BYTES for spec in specs]


async def test_each_turn_sends_what_is_new_through_any_gateway(start, sent):
    system, history = await start(gateways=2), HISTORY
    for turn in range(4):
        answer = await ask(system.client(gateway=turn % 2), history, B + 1)
        history = history + answer.token_ids + tokens(B - 1, turn)
    assert num_tokens(sent) == [80 * B, B, B, B]
    await system.settled()


async def test_a_public_prefix_is_sent_and_the_blocks_after_it_are_not(start, sent):
    system_message = {"role": "system", "content": "Be brief. " * 10}
    system = await start(public_prefixes=[{"name": "brief", "messages": [system_message]}])
    chat = [system_message, {"role": "user", "content": "Hello. " * 200}]
    options = {"messages": chat, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    first, again = [await system.client().generate(**options) for _ in range(2)]
    assert again.token_ids == first.token_ids
    assert (
        0
        < sent[1].num_public_blocks * B
        < num_tokens(sent)[1]
        <= (sent[1].num_public_blocks + 1) * B
    )


async def test_the_blocks_of_an_answer_that_still_runs_are_left_out_too(start, gate, sent):
    system = await start(**STEPPED)
    door, client = gate(system.workers[0]), system.client()
    first = asyncio.create_task(ask(client, HISTORY, 200))
    door.allow(30)

    async def is_listed():
        return (await system.admin("CheckIndex")).entries >= 80

    await eventually(is_listed)
    second = asyncio.create_task(ask(client, NEXT, 200))
    await eventually(lambda: len(system.engine.requests()) == 2)
    door.open()
    await asyncio.gather(first, second)
    assert num_tokens(sent) == [80 * B, B + 3]


async def test_a_worker_that_has_lost_the_blocks_is_sent_them_all(start, sent):
    tenant = f"t{secrets.token_hex(8)}"
    system = await start(tenants={tenant: {"tokens_per_minute": 10**6, "requests_per_minute": 2}})
    client, cache = system.client(tenant), system.engine.kv.cache
    await ask(client, HISTORY)
    await system.settled()
    resume_digests = stop_digests(system.workers[0])
    cache.drop(tenant, [[*cache.pool.cached(tenant).values()][50]], Cause.WORKER)
    for _ in system.outbox._events.take():  # The index does not hear of it.
        pass
    assert (await ask(client, NEXT, 40)).usage.cached_tokens == 50 * B
    assert num_tokens(sent) == [80 * B, B + 3, len(NEXT)]
    assert (sent[1].lease_id, sent[1].allowed_tokens) == (sent[2].lease_id, sent[2].allowed_tokens)
    [worker] = system.gateway.model.fleet.serving.values()
    assert worker.own_load == 0
    resume_digests()
    await system.settled()


async def test_only_the_requests_own_chain_is_restored_and_a_purge_erases_it(start, sent):
    system = await start()
    for prompt in (HISTORY, NEXT):
        await ask(system.client(), prompt)

    def restored(**changes):
        spec = RunRequest.FromString(sent[1].SerializeToString())
        spec.MergeFrom(RunRequest(**changes))
        try:
            restore_omitted(system.workers[0].inner.engine, spec, [])
        except Refusal as refusal:
            return refusal.field
        return [*hashing.unpack_tokens(spec.token_ids)]

    assert restored() == NEXT
    assert restored(tenant="b") == restored(namespace_key=bytes(32)) == OMITTED
    assert restored(num_public_blocks=1) == restored(omitted={"num_blocks": 79}) == OMITTED
    blocks = [*system.engine.kv.pool.cached("a").values()]
    await system.client().purge()
    assert restored() == OMITTED
    assert not any(block.tokens for block in blocks)
