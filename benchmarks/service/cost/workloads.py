"""One round of each workload, which gives the CPU time for each request or token."""

import asyncio
import contextlib
import json
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from benchmarks.service.cost import chats
from benchmarks.service.cost.gateways import Gateway

_ROUND_SECONDS = 2.0
_SETTLE_SECONDS = 0.3  # for what a request leaves behind: reports, the index and the ledger
_TURNS = 60  # of each agent in a round, with the stated history in the middle
_SYSTEM_PROMPT = chats.words(150)
_TOOLS = chats.tools(30)


@dataclass
class Round:
    count: int = 0  # of requests, or of tokens
    cpu_seconds: Counter[str] = field(default_factory=Counter)  # by service
    p99_gap: float = 0  # the seconds between a stream's tokens

    def cost(self, service: str = "") -> float:
        seconds = self.cpu_seconds[service] if service else self.cpu_seconds.total()
        return seconds / self.count


class Workload(NamedTuple):
    title: str
    run: Callable[[Gateway], Awaitable[Round]]
    step_seconds: float = 0


@contextlib.contextmanager
def _measuring(gateway: Gateway) -> Iterator[Round]:
    result, before = Round(), gateway.cpu_seconds()
    yield result
    result.cpu_seconds = gateway.cpu_seconds() - before


async def _ask(gateway: Gateway, caller: int, chat: chats.Chat) -> None:
    async for _ in gateway.send(caller, chat.body()):
        pass


def _short_chat(gateway: Gateway, tools: list[chats.Json], **options: Any) -> chats.Chat:
    chat = gateway.chat(tools, **options)
    chat.say("system", _SYSTEM_PROMPT)
    chat.say("user", chats.words(20))
    return chat


async def _chats(gateway: Gateway) -> Round:
    async def call(caller: int) -> None:
        while time.monotonic() < end:
            await _ask(gateway, caller, _short_chat(gateway, [], max_tokens=1))
            result.count += 1

    end = time.monotonic() + _ROUND_SECONDS
    with _measuring(gateway) as result:
        await asyncio.gather(*map(call, range(16)))
        await asyncio.sleep(_SETTLE_SECONDS)
    return result


async def _agents(num_calls: int, gateway: Gateway) -> Round:
    def use_a_tool(chat: chats.Chat) -> None:
        name = secrets.choice(_TOOLS)["name"]
        arguments = json.dumps({"path": chats.words(2), "pattern": chats.words(4)})
        chat.call(f"call_{secrets.token_hex(12)}", name, arguments, chats.words(250))

    async def go_on(caller: int) -> None:
        for _ in range(_TURNS):
            use_a_tool(agents[caller])
            await _ask(gateway, caller, agents[caller])
            result.count += 1

    agents = [_short_chat(gateway, _TOOLS, max_tokens=1) for _ in range(4)]
    for caller, chat in enumerate(agents):  # The history is cached before the measured turns.
        for _ in range(num_calls - _TURNS // 2):
            use_a_tool(chat)
        await _ask(gateway, caller, chat)
    await asyncio.sleep(_SETTLE_SECONDS)
    with _measuring(gateway) as result:
        await asyncio.gather(*map(go_on, range(len(agents))))
        await asyncio.sleep(_SETTLE_SECONDS)
    return result


async def _streams(
    num_streams: int, gateway: Gateway, tools: list[chats.Json], **options: Any
) -> Round:
    """Measures while every stream runs. An event counts as one token, even if it has several."""
    started: set[int] = set()
    gaps: list[float] = []

    async def read(caller: int) -> None:
        chat, last = _short_chat(gateway, tools, max_tokens=4000, stream=True, **options), 0.0
        async with contextlib.aclosing(gateway.send(caller, chat.body())) as parts:
            async for num_events in parts:
                now = time.monotonic()
                gaps.extend([now - last, *[0.0] * num_events][:num_events])
                last = now
                started.add(caller)
        raise AssertionError(f"a stream from {gateway.name} ended early")

    async with asyncio.TaskGroup() as group:
        readers = [group.create_task(read(caller)) for caller in range(num_streams)]
        while len(started) < num_streams:
            await asyncio.sleep(0.1)
        await asyncio.sleep(_SETTLE_SECONDS)
        gaps.clear()
        with _measuring(gateway) as result:
            await asyncio.sleep(_ROUND_SECONDS)
        result.count, result.p99_gap = len(gaps), statistics.quantiles(gaps, n=100)[-1]
        for reader in readers:
            reader.cancel()
    await asyncio.sleep(_SETTLE_SECONDS + num_streams / 1000)
    return result


_plain = partial(_streams, 64, tools=[])
WORKLOADS = {
    "chat": Workload("A chat of 170 words", _chats),
    "turn": Workload("An agent's next turn, 90 calls", partial(_agents, 90)),
    "long-turn": Workload("An agent's next turn, 900 calls", partial(_agents, 900)),
    "token": Workload("A token of 64 streams", _plain, 0.02),
    "crowd": Workload("A token of 1,000 streams", partial(_streams, 1000, tools=[]), 0.2),
    "logprobs": Workload(
        "A token with top_logprobs=20", partial(_plain, logprobs=True, top_logprobs=20), 0.02
    ),
    "tools": Workload("A token that may start a call", partial(_plain, tools=_TOOLS[:3]), 0.02),
    "stops": Workload("A token with stop strings", partial(_plain, stop=["\nUser:", "###!"]), 0.02),
}
