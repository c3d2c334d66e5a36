"""Runs a request's answers side by side, within its tenant's slots and token rate."""

import asyncio
from collections.abc import Awaitable, Callable

from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.tenants.caller import Caller

Send = Callable[[pb.GenerateResponse], Awaitable[None]]
# Takes an answer's index. Sends all of its messages but the last, which it returns.
RunAnswer = Callable[[int, Send], Awaitable[pb.GenerateResponse]]

_SECONDS_APART = 0.001  # Starting them all in one turn of the event loop would hold up others.


async def fan_out(caller: Caller, run: RunAnswer, send: Send) -> pb.GenerateResponse:
    """Runs every answer, and returns the last message of all. A failure ends the other answers."""
    num_answers = len(caller.job.answers)
    if num_answers == 1:
        return await run(0, send)
    with caller.extra_slots(num_answers - 1) as num_extra:
        answers = _ParallelAnswers(caller, run, send, num_slots=1 + num_extra)
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(num_answers):
                    group.create_task(answers.run_one(index))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return answers.last_message


class _ParallelAnswers:
    def __init__(self, caller: Caller, run: RunAnswer, send: Send, num_slots: int) -> None:
        self.last_message = pb.GenerateResponse()
        self._caller = caller
        self._run = run
        self._send = send
        self._num_unfinished = len(caller.job.answers)
        self._slots = asyncio.Semaphore(1 if caller.permit else num_slots)
        if caller.permit:  # The first answer claims the slots for all, and may get fewer.
            caller.permit.wanted_slots, caller.permit.on_admitted = num_slots, self._add_slots
        self._starting = asyncio.Lock()
        self._sending = asyncio.Lock()  # A stream takes one write at a time.
        self._computed = {leader: asyncio.Event() for leader in caller.job.leaders}

    async def run_one(self, index: int) -> None:
        """Runs one answer, when it has a slot.

        An input's other answers wait until its first has a token. Its worker then has the blocks.
        """
        answer = self._caller.job.answers[index]
        input_is_computed = self._computed[answer.leader or answer]

        async def send(message: pb.GenerateResponse) -> None:
            input_is_computed.set()
            async with self._sending:
                await self._send(message)

        if answer.leader:
            await input_is_computed.wait()
        async with self._slots:
            if index:
                async with self._starting:
                    await asyncio.sleep(_SECONDS_APART)
                    await self._caller.wait_for_token_rate()
            last = await self._run(index, send)
        self._num_unfinished -= 1
        if self._num_unfinished:
            await send(last)
        else:
            self.last_message = last

    def _add_slots(self, num_slots: int) -> None:
        for _ in range(num_slots - 1):
            self._slots.release()
