"""The index foretells a stock vLLM's hits, on models with several cache groups."""

import random

import pytest

from prefixgate_worker.vllm import survey
from prefixgate_worker.vllm.client import Client
from prefixgate_worker.vllm.mirror import Mirror
from tests.support.checkpoints import make_checkpoint
from tests.support.system import GREEDY, tokens
from tests.support.vllm.layouts import LAYOUTS
from tests.support.vllm.real import Vllm
from tests.support.vllm.variants import tiny_vllm

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=LAYOUTS)
async def vllm(request, release, tmp_path_factory):
    block_size, num_blocks, make = LAYOUTS[request.param]
    model = make(tmp_path_factory.mktemp("model"))
    flags = ("--num-gpu-blocks-override", num_blocks, "--max-model-len", 800)
    async with Vllm(model, *flags, plugin=False, release=release).running() as server:
        server.block_size = block_size
        yield server


class Chats:
    """A system in front of a vLLM, and what its index promised for each request."""

    def __init__(self, start, monkeypatch):
        self._start, self._promised = start, None
        lease = Mirror.lease

        def noting(mirror, request):
            self._promised = request.spec.plan.num_blocks * request.block_size
            lease(mirror, request)

        monkeypatch.setattr(Mirror, "lease", noting)

    async def serve(self, vllm, **settings):
        own = {"model": vllm.model, "block_size": vllm.block_size}
        self.system = await self._start(**vllm.settings | own | settings)
        self._client = self.system.client()

    async def ask(self, prompt, max_tokens=1):
        """Returns the tokens promised, the tokens that vLLM reused, and the miss reason."""
        await self.system.settled()
        self.answer = await self._client.generate(token_ids=prompt, max_tokens=max_tokens, **GREEDY)
        return self._promised, self.answer.usage.cached_tokens, self.answer.miss_reason

    async def converse(self, seed, num_requests):
        """Yields what `ask` returns, for chats that share their starts, go on and repeat."""
        rng, prompts = random.Random(seed), [tokens(200, f"{seed} {n}") for n in range(3)]
        for _ in range(num_requests):
            earlier = rng.choice(prompts[:3] + prompts[-6:])
            kept = rng.choice([len(earlier), len(earlier), rng.randrange(len(earlier))])
            prompt = earlier[: min(kept, 600)] + tokens(rng.choice([1, 1, 30, 150]), rng.random())
            yield await self.ask(prompt, rng.choice([1, 1, 1, 20]))
            prompts.append(prompt + self.answer.token_ids * rng.randrange(2))


@pytest.fixture
def chats(start, monkeypatch):
    return Chats(start, monkeypatch)


async def test_the_block_size_is_the_one_on_which_hits_land(vllm):
    async with Client(vllm.url, None) as client:
        server = await survey.describe(client, str(vllm.model), None)
    assert (server.block_size, server.has_plugin) == (vllm.block_size, False)


@pytest.mark.parametrize("settings", [{}, {"vllm_events": None}], ids=["events", "no events"])
async def test_a_system_prompt_is_promised_only_once_vllm_can_resume_there(vllm, chats, settings):
    await chats.serve(vllm, **settings)
    size = 320
    first, second, third, fourth = (tokens(size, "system") + tokens(170, n) for n in range(4))
    assert await chats.ask(first) == (0, 0, "new_content")
    assert await chats.ask(second) == (0, 0, "not_resumable")
    # Only events tell the worker that vLLM has now kept its state where the two chats part.
    assert await chats.ask(third) == (0 if settings else size, size, "new_content")
    assert await chats.ask(fourth) == (size, size, "new_content")
    whole = (len(fourth) - 1) // vllm.block_size * vllm.block_size
    assert await chats.ask(fourth) == (whole, whole, "none")


async def test_with_events_each_hit_is_foretold_through_evictions(vllm, chats):
    await chats.serve(vllm)
    results = [each async for each in chats.converse(0, 80)]
    assert not [(n, each) for n, each in enumerate(results) if each[0] != each[1]]
    assert {"none", "new_content", "not_resumable"} <= {why for _, _, why in results}
    assert await chats.system.workers[0].metric("prefixgate_evicted_blocks_total") > 10


async def test_after_lost_events_it_learns_from_reports_and_promises_no_more(vllm, chats):
    await chats.serve(vllm)
    prompt = tokens(400, 0)
    await chats.ask(prompt)
    chats.system.workers[0].inner.engine.relay.tracker.reset("gap")
    whole = (len(prompt) - 1) // vllm.block_size * vllm.block_size
    assert await chats.ask(prompt) == (0, whole, "none")
    assert await chats.ask(prompt) == (whole, whole, "none")
    assert await chats.ask(prompt[:200]) == (0, 0, "not_resumable")


async def test_a_model_with_windows_alone_is_guessed_although_it_sends_events(chats, tmp_path):
    model = make_checkpoint(tmp_path, "mistral", sliding_window=40)
    async with Vllm(model, plugin=False).running() as vllm:
        vllm.block_size = 16
        await chats.serve(vllm)
        results = [each async for each in chats.converse(0, 25)]
    assert all(promised <= reused for promised, reused, _ in results)
    assert sum(promised for promised, _, _ in results) > sum(n for _, n, _ in results) / 2


@pytest.mark.long
@pytest.mark.parametrize("variant", ["windows", "mamba"])
async def test_without_events_no_more_is_promised_than_vllm_reuses(chats, tmp_path, variant):
    async with tiny_vllm(
        variant, tmp_path, "--num-gpu-blocks-override", 2000, plugin=False
    ).running() as vllm:
        vllm.block_size = 16
        await chats.serve(vllm, vllm_events=None)
        results = [each async for each in chats.converse(1, 40)]
    assert all(promised <= reused for promised, reused, _ in results)
    assert sum(promised for promised, _, _ in results) > sum(n for _, n, _ in results) / 2


@pytest.mark.long
@pytest.mark.parametrize("interval", ["None", "64"])
async def test_a_vllm_that_keeps_more_windows_is_followed_too(chats, tmp_path, interval):
    flags = ("--prefix-cache-retention-interval", interval, "--max-model-len", 800)
    flags += ("--num-gpu-blocks-override", 160)
    async with tiny_vllm("windows", tmp_path, *flags, plugin=False).running() as vllm:
        vllm.block_size = 16
        await chats.serve(vllm)
        await chats.ask(tokens(320, 0) + tokens(170, 1))
        assert await chats.ask(tokens(320, 0) + tokens(170, 2)) == (320, 320, "new_content")
        results = [each async for each in chats.converse(1, 60)]
    assert not [(n, each) for n, each in enumerate(results) if each[0] != each[1]]


@pytest.mark.long
async def test_a_block_may_have_more_than_4096_tokens(chats, tmp_path):
    size, model = 4224, make_checkpoint(tmp_path, max_position_embeddings=4300)
    flags = ("--block-size", size, "--num-gpu-blocks-override", 9)
    async with Vllm(model, *flags, plugin=False).running() as vllm:
        vllm.block_size = size
        await chats.serve(vllm)
        await chats.ask(prompt := tokens(size + 1, 0))
        assert await chats.ask(prompt) == (size, size, "none")
