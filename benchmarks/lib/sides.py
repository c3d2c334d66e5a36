"""One side of a comparison: a model-free system under as many requests as it can take."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

import grpc
import psutil

from benchmarks.lib.harness import GREEDY, fresh_tokens
from benchmarks.lib.trees import Up
from prefixgate.v1.gateway_pb2 import GenerateRequest

CALLERS = 32


class Side:
    def __init__(self, system: Up, keys: list[str], max_tokens: int) -> None:
        """The callers use the API keys `keys` in turn."""
        self.address = system.address
        self.num_sent = 0
        self._keys = itertools.cycle(keys)
        children = psutil.Process(system.pid).children()
        self._gateway = next(child for child in children if "gateway" in child.cmdline())
        self.request = GenerateRequest(token_ids=fresh_tokens(256), max_tokens=max_tokens, **GREEDY)

    async def round(
        self,
        channel: grpc.aio.Channel,
        seconds: float,
        finish: Callable[[], Awaitable[object]] | None = None,
    ) -> tuple[float, float]:
        """Returns the time for each request, and the gateway's CPU time for each.

        `finish` is awaited after the last request, and its time counts too.
        """
        generate = channel.unary_stream("/prefixgate.v1.GatewayService/Generate")
        request, before = self.request.SerializeToString(), self.num_sent

        async def caller() -> None:
            while time.perf_counter() < started + seconds:
                metadata = [("authorization", f"Bearer {next(self._keys)}")]
                async for _ in generate(request, metadata=metadata):
                    pass
                self.num_sent += 1

        cpu, started = self._cpu_seconds(), time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        if finish:
            await finish()
        count = self.num_sent - before
        return (time.perf_counter() - started) / count, (self._cpu_seconds() - cpu) / count

    def _cpu_seconds(self) -> float:
        return float(sum(self._gateway.cpu_times()[:2]))
