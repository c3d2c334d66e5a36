"""Runs a request's answers side by side, within its tenant's slots and token rate."""

import asyncio
from collections.abc import Awaitable, Callable

from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.serving.outlet import Outlet
from prefixgate_gateway.tenants.caller import Caller

# Takes an answer's index. Sends all of its messages but the last, which it returns.
RunAnswer = Callable[[int, Outlet], Awaitable[pb.GenerateResponse]]

_SECONDS_APART = 0.001  # Starting them all in one turn of the event loop would hold up others.


async def fan_out(caller: Caller, run: RunAnswer, outlet: Outlet) -> pb.GenerateResponse:
    """Runs every answer, and returns the last message of all. A failure ends the other answers."""
    num_answers = len(caller.job.answers)
    if num_answers == 1:
        return await run(0, outlet)
    with caller.extra_slots(num_answers - 1) as num_extra:
        answers = _ParallelAnswers(caller, run, outlet, num_slots=1 + num_extra)
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(num_answers):
                    group.create_task(answers.run_one(index))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return answers.last_message


class _SharedOutlet:
    """One answer's way to the outlet that all share. Its first message sets `has_sent`."""

    def __init__(self, outlet: Outlet, draining: asyncio.Lock, has_sent: asyncio.Event) -> None:
        self._outlet = outlet
        self._draining = draining
        self._has_sent = has_sent

    def send(self, message: pb.GenerateResponse) -> bool:
        self._has_sent.set()
        return self._outlet.send(message)

    async def drain(self) -> None:
        async with self._draining:
            await self._outlet.drain()


class _ParallelAnswers:
    def __init__(self, caller: Caller, run: RunAnswer, outlet: Outlet, num_slots: int) -> None:
        self.last_message = pb.GenerateResponse()
        self._caller = caller
        self._run = run
        self._outlet = outlet
        self._num_unfinished = len(caller.job.answers)
        self._slots = asyncio.Semaphore(1 if caller.permit else num_slots)
        if caller.permit:  # The first answer claims the slots for all, and may get fewer.
            caller.permit.wanted_slots, caller.permit.on_admitted = num_slots, self._add_slots
        self._starting = asyncio.Lock()
        self._draining = asyncio.Lock()
        self._computed = {leader: asyncio.Event() for leader in caller.job.leaders}

    async def run_one(self, index: int) -> None:
        """Runs one answer, when it has a slot.

        An input's other answers wait until its first has a token. Its worker then has the blocks.
        """
        answer = self._caller.job.answers[index]
        input_is_computed = self._computed[answer.leader or answer]
        outlet = _SharedOutlet(self._outlet, self._draining, input_is_computed)
        if answer.leader:
            await input_is_computed.wait()
        async with self._slots:
            if index:
                async with self._starting:
                    await asyncio.sleep(_SECONDS_APART)
                    await self._caller.wait_for_token_rate()
            last = await self._run(index, outlet)
        self._num_unfinished -= 1
        if not self._num_unfinished:
            self.last_message = last
        elif not outlet.send(last):
            await outlet.drain()

    def _add_slots(self, num_slots: int) -> None:
        for _ in range(num_slots - 1):
            self._slots.release()
