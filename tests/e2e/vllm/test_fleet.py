"""Two stock vLLM servers behind one gateway."""

import asyncio
import contextlib
import itertools
import random
import signal
from collections import Counter

import pytest

from tests.support.system import B, eventually, tokens

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("dns")]

CHATS, TURNS = 32, 4
# Routing rightly moves a chat off a server that has fallen far behind. With so few follow-ups at
# once, no queue outweighs a chat's prefix, however unevenly a busy machine runs the two servers.
FOLLOW_UPS_AT_ONCE = 6


@pytest.fixture(params=["events", "no events"])
async def fleet(request, start_vllm, start):
    """The system, and its servers by their workers' ids."""
    flags = ("--num-gpu-blocks-override", "2000")
    servers = [await start_vllm(*flags, plugin=False) for _ in range(2)]
    own = [s.settings if request.param == "events" else {"vllm_url": s.url} for s in servers]
    system = await start(**own[0], gateways=0)
    await system.add("workers", **own[1])
    await system.add("gateways", worker_addresses=",".join(w.address for w in system.workers))
    await system.serving(2)
    workers = system.gateway.inner.registry.workers
    return system, {workers[w.address].id: s for w, s in zip(system.workers, servers, strict=True)}


async def test_chats_stay_where_they_are_held_and_a_kill_loses_no_request(fleet):
    system, servers = fleet
    all_have_begun, slots = asyncio.Barrier(CHATS), asyncio.Semaphore(FOLLOW_UPS_AT_ONCE)

    async def chat(number):
        """Returns, for each turn, where it went and the part of the turn before that it reused."""
        client, rng = system.client("ab"[number % 2]), random.Random(number)
        history, turns = tokens(16 * B, number), []
        for turn in range(TURNS):
            await asyncio.sleep(rng.uniform(0, 0.05))
            num_held = (len(history) - 1) // B * B
            history += tokens(24, f"{number} {turn}")
            async with slots if turn else contextlib.nullcontext():
                answer = await client.generate(token_ids=history, max_tokens=16, ignore_eos=True)
            if not turn:
                await all_have_begun.wait()
            history += answer.token_ids
            turns.append((answer.worker_id, answer.usage.cached_tokens >= num_held))
        return turns

    chats = await asyncio.gather(*map(chat, range(CHATS)))
    stayed = [now == (before[0], True) for c in chats for before, now in itertools.pairwise(c)]
    firsts = Counter(turns[0][0] for turns in chats)
    print(f"{sum(stayed)} of {len(stayed)} follow-ups stayed; first turns: {[*firsts.values()]}")
    assert sum(stayed) >= 0.95 * len(stayed)
    assert min(firsts[worker_id] for worker_id in servers) >= CHATS // 4

    lost_id, victim = next(iter(servers.items()))
    for server in servers.values():  # Or they would answer before the kill.
        server.send_signal(signal.SIGSTOP)
    asks = [
        system.client("ab"[n % 2]).generate(token_ids=tokens(20 * B, f"late {n}"), max_tokens=4)
        for n in range(CHATS)
    ]
    answering = asyncio.gather(*asks)
    engine = system.workers[0].inner.engine
    await eventually(lambda: len(engine.requests()) >= CHATS // 4)
    num_caught = len(engine.requests())
    await victim.kill()
    for server in servers.values():
        if server is not victim:
            server.send_signal(signal.SIGCONT)
    answers = await answering
    print(f"{num_caught} requests were on the killed server; {len(answers)} were answered")
    assert all(answer.usage.completion_tokens for answer in answers)
    assert sum(answer.worker_id == lost_id for answer in answers) < num_caught
    await system.serving(1)
    await system.settled()
