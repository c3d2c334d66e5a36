"""The stand-in for vLLM says what the real one said."""

import itertools
import json
from collections import Counter

import httpx
import pytest

from tests.support.vllm import recording
from tests.support.vllm.recording import COMPLETIONS, RESET
from tests.support.vllm.stand_in import StandIn


def with_numbered_hashes(events):
    numbers = {None: None}
    for event in events:
        event = dict(event)
        if "block_hashes" in event:
            event["block_hashes"] = [
                numbers.setdefault(each, len(numbers)) for each in event["block_hashes"]
            ]
        if "parent_block_hash" in event:
            event["parent_block_hash"] = numbers[event["parent_block_hash"]]
        yield event


def stretches():
    """Each starts with an empty cache. A cancel ends one, as vLLM may compute more meanwhile."""
    for is_reset, group in itertools.groupby(recording.exchanges(), lambda e: e["path"] == RESET):
        if not is_reset:
            streams = (each for each in group if "chunks" in each)
            yield [*itertools.takewhile(lambda each: each["chunks"][-1].get("usage"), streams)]


@pytest.mark.slow
async def test_it_gives_the_recorded_counts_and_events_for_the_recorded_requests():
    kinds, server = Counter(), StandIn(improvises=False)
    server.token_seconds = 0
    for stretch in [*stretches()][1:]:  # The first found the cache as it happened to be.
        async with server.running(), httpx.AsyncClient(trust_env=False, verify=False) as http:
            for exchange in stretch:
                reply = await http.post(server.url + COMPLETIONS, json=exchange["request"])
                *_, last, _done = reply.text.strip().split("\n\n")
                usage = json.loads(last.removeprefix("data: "))["usage"]
                assert usage == exchange["chunks"][-1]["usage"]
                kinds["hit"] += bool(usage["prompt_tokens_details"]["cached_tokens"])
        recorded = [event for each in stretch for event in each["events"]]
        recorded = [event for event in recorded if event["type"] != "AllBlocksCleared"]
        assert [*with_numbered_hashes(server.published)] == [*with_numbered_hashes(recorded)]
        kinds.update(event["type"] for event in recorded)
    assert min(kinds[kind] for kind in ("hit", "BlockStored", "BlockRemoved")) >= 10
