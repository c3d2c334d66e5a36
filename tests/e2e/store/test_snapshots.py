"""The store, for a model that keeps a state. A wrong snapshot changes a model-free answer."""

import pytest

from prefixgate.internal.store.paths import ObjectPath
from prefixgate_gateway.fleet import router
from tests.support.load import ask
from tests.support.stores import PROMPT, RUN, WHOLE, flipped, replace_worker, reuse, written
from tests.support.system import GREEDY, B, tokens

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("state_shape")]

RULES = [{"role": "system", "content": "Answer politely and briefly. " * 19}]


@pytest.fixture
async def system(folder_store, start):
    return await start(**folder_store.settings(kv_blocks=1600, kv_host_bytes="64KiB"))


async def restart(system):
    await written(system)
    await replace_worker(system)


def snapshot_ends(store, *where, **user):
    return {
        each for each in store.objects(*where, **user) if not any(ObjectPath.parse(each).name[-4:])
    }


async def test_a_new_worker_resumes_at_the_stored_snapshot(system):
    client, longer = system.client(), PROMPT + tokens(RUN, "more")
    assert await reuse(client) == (0, 0)
    await restart(system)
    assert await reuse(client) == (WHOLE, WHOLE)
    assert await reuse(client, longer) == (WHOLE, 0)
    await restart(system)
    assert await reuse(client) == (WHOLE, WHOLE)
    assert await reuse(client, longer) == (WHOLE + RUN, RUN), "only what the pool lacks"
    assert await reuse(system.client("b")) == (0, 0)
    await system.settled()


async def test_stored_blocks_without_a_snapshot_get_one_at_their_second_sight(system):
    client = system.client()
    await reuse(client)
    await restart(system)
    second = await ask(client, PROMPT[: 2 * RUN + 9] + tokens(2 * RUN, 1), 4)
    assert (second.usage.cached_tokens, second.miss_reason) == (0, "not_resumable")
    await restart(system)
    assert await reuse(client, PROMPT[: 2 * RUN + 9] + tokens(2 * RUN, 2)) == (2 * RUN, 2 * RUN)


async def test_a_snapshot_is_found_behind_the_gaps_of_a_long_lookup(system, monkeypatch):
    monkeypatch.setattr(router, "_MIN_THINNED_BLOCKS", 1)
    client, long = system.client(), PROMPT[:WHOLE] + tokens(25 * RUN, "long")
    await reuse(client)
    await reuse(client, long + [5] * (RUN + 1))
    await restart(system)
    assert await reuse(client, [*long, 6]) == (WHOLE, WHOLE)


@pytest.mark.parametrize("part", ["block", "snapshot"])
async def test_a_damaged_object_costs_one_hit_and_is_written_again(system, folder_store, part):
    client = system.client()
    await reuse(client)
    await restart(system)
    [path] = snapshot_ends(folder_store) if part == "snapshot" else folder_store.chain()[1:2]
    folder_store.write({path: flipped(folder_store.read([path])[path], 20)})
    reply = await ask(client, PROMPT, 4)
    assert (reply.usage.cached_tokens, reply.miss_reason) == (0, "not_loaded")
    await restart(system)
    assert await reuse(client) == (WHOLE, WHOLE)


async def test_an_end_users_snapshot_is_sealed_and_purged_as_theirs(system, folder_store):
    client, chat = system.client(), [*RULES, {"role": "user", "content": "It is 12345. " * 40}]

    async def loaded(user):
        await restart(system)
        reply = await client.generate(messages=chat, user=user, max_tokens=1, **GREEDY)
        return reply.usage.loaded_tokens

    assert [await loaded(each) for each in ("ann", "ann")] == [0, 4 * RUN]
    assert len(snapshot_ends(folder_store, "a", "", user="ann")) == 1
    await client.purge(user="ann")
    assert len(snapshot_ends(folder_store)) == 1
    assert [await loaded(each) for each in ("bob", "ann")] == [2 * RUN, 2 * RUN]


async def test_a_new_worker_loads_a_public_prefix_and_a_chat_after_it(folder_store, start):
    public = [{"name": "rules", "messages": RULES}]
    system = await start(**folder_store.settings(kv_blocks=600), public_prefixes=public)
    chat = {"messages": [*RULES, {"role": "user", "content": "Why? " * 45}], "max_tokens": 9}
    cold = await system.client().generate(**chat, **GREEDY)
    await restart(system)
    assert system.engine.stats.computed_tokens == 3 * B
    loaded = await system.client().generate(**chat, **GREEDY)
    assert (loaded.token_ids, loaded.usage.cached_tokens) == (cold.token_ids, WHOLE)


async def test_a_new_worker_resumes_in_a_long_answer(system, folder_store):
    first = await ask(client := system.client(), PROMPT, 3 * RUN)
    await restart(system)
    assert await reuse(client, [*PROMPT, *first.token_ids, 5]) == (2 * WHOLE, 2 * WHOLE)
    assert len(snapshot_ends(folder_store)) == 2, "only the prompt's and the answer's last"


@pytest.mark.parametrize("is_damaged", [False, True])
async def test_a_chat_with_a_part_of_a_public_prefix_loads(folder_store, start, is_damaged):
    public = [{"name": "rules", "messages": RULES}]
    system = await start(**folder_store.settings(kv_blocks=600), public_prefixes=public)
    text = RULES[0]["content"][:100] + "But not always. " * 44
    chat = {"messages": [{"role": "system", "content": text}], "max_tokens": 9} | GREEDY
    cold = await system.client().generate(**chat)
    await restart(system)
    if is_damaged:
        folder_store.write(dict.fromkeys(snapshot_ends(folder_store, "a"), b"spoilt"))
    again = await system.client().generate(**chat)
    assert again.token_ids == cold.token_ids
    assert again.usage.cached_tokens == (cold.usage.cached_tokens if is_damaged else WHOLE)
    await system.settled()
