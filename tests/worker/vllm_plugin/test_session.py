"""The order in which a session passes commands on, when vLLM is slow to check a grammar."""

import asyncio

from prefixgate_worker.vllm_plugin import protocol as p
from prefixgate_worker.vllm_plugin.session import Session


class SlowOnGrammars:
    """A `Frontend` that notes what reaches the engine."""

    def __init__(self):
        self.seen, self.is_checked = [], asyncio.Event()

    async def prepare(self, tag, salt, token_ids, sampling):
        if sampling.grammar:
            await self.is_checked.wait()

        async def submit(on_output):
            await asyncio.sleep(0)
            self.seen.append(f"submit {tag.number}")
            return str(tag.number)

        return submit

    async def abort(self, names):
        self.seen += [f"abort {name}" for name in names]

    async def command(self, command):
        self.seen.append(type(p.decode_command(command)).__name__)


def submit(number, grammar=""):
    return p.encode(p.Submit(p.Tag(number, "a"), b"", bytes(4), p.Sampling(grammar=grammar)))


async def test_a_grammar_holds_up_no_other_request():
    session = Session(vllm := SlowOnGrammars())
    await session.receive(submit(1, "start: /a/"))
    await session.receive(submit(2))
    vllm.is_checked.set()
    await asyncio.sleep(0.01)
    assert vllm.seen == ["submit 2", "submit 1"]


async def test_no_request_reaches_the_engine_after_its_cancel():
    """Otherwise it would leave KV after the purge that follows the cancel."""
    outcomes = set()
    for num_turns in range(6):
        session = Session(vllm := SlowOnGrammars())
        await session.receive(submit(1, "start: /a/"))
        vllm.is_checked.set()
        for _ in range(num_turns):
            await asyncio.sleep(0)
        await session.receive(p.encode(p.Cancel(1)))
        await asyncio.sleep(0.01)
        outcomes.add(tuple(vllm.seen))
    assert outcomes == {("Cancel",), ("submit 1", "abort 1", "Cancel")}
