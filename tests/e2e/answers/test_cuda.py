"""The services with a worker on a pretend or a real card, against one on the CPU."""

import asyncio
import json

import pytest
import torch
from structlog.testing import capture_logs

from tests.support.checkpoints import make_checkpoint, make_tiny
from tests.support.pretend_cuda import pretend_cuda
from tests.support.stores import RUN, push_out, replace_worker, written
from tests.support.system import GREEDY, tokens

PREFIX = tokens(2 * RUN, "shared")
FEW = dict.fromkeys([70, 71, 72], 12.0)  # Answers then repeat themselves, and drafts are right.
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": SCHEMA}}
OPTIONS = [
    GREEDY | {"top_logprobs": 3},
    GREEDY | {"logit_bias": FEW},
    GREEDY | {"logit_bias": FEW, "frequency_penalty": 0.05, "repetition_penalty": 1.1},
    GREEDY | {"logit_bias": FEW, "temperature": 0.8, "top_p": 0.9, "min_p": 0.01, "seed": 1},
    {"response_format": AS_JSON, "temperature": 0, "max_tokens": 80},
]


@pytest.fixture(
    params=[
        pytest.param("pretend", marks=pytest.mark.slow),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def pretend_machine(request):
    """None on a real card."""
    if request.param == "real":
        yield None
        return
    with pretend_cuda() as machine:
        yield machine


async def ask_together(system):
    client = system.client()
    calls = [
        client.generate(
            token_ids=PREFIX + tokens(1 + n, n), logprobs=True, **{"max_tokens": 16} | options
        )
        for n, options in enumerate(OPTIONS)
    ]
    return await asyncio.gather(*calls)


async def answers_from_every_tier(start, store, model, machine, **settings):
    """Returns a CUDA worker's answers when cold, and on KV from the device, host and store."""
    settings |= {"model": model, "model_free": False, "threads": 1, "dtype": "float32"}
    on_cuda = store.settings(device="cuda", speculative_tokens=7, kv_host_bytes=8 << 20)
    on_cpu = await start(**settings | {"exact": False})
    expected = await ask_together(on_cpu)
    assert json.loads(expected[-1].text).keys() == {"colour", "ripe"}

    with capture_logs() as logs:
        system = await start(**settings | on_cuda, kv_store_buffer_bytes=32 << 20)
    assert not [each for each in logs if each["log_level"] == "error"]
    assert system.engine.runner.backend.name == "triton"
    rounds = [await ask_together(system), await ask_together(system)]
    await written(system)
    await push_out(system)
    rounds.append(await ask_together(system))
    stats = system.engine.stats
    assert stats.accepted_tokens > 0
    assert all(stats.reused_tokens["a"][tier] >= len(PREFIX) for tier in ("device", "host"))

    await replace_worker(system)
    if machine:
        buffers = [
            torch.frombuffer(x, dtype=torch.uint8) for x in system.engine.store.block_buffers
        ]
        assert all(map(machine.is_locked, buffers))
    rounds.append(await ask_together(system))
    assert system.engine.stats.reused_tokens["a"]["store"] == len(PREFIX)
    for answers in rounds:
        for answer, right in zip(answers, expected, strict=True):
            assert answer.token_ids == right.token_ids
            assert answer.logprobs == pytest.approx(right.logprobs, abs=1e-3)

    await system.client().purge()
    runner = system.engine.runner
    assert not any(runner.block(n).any() for n in range(system.engine.kv.pool.num_blocks))
    return rounds


async def test_the_native_decoder_answers_as_on_the_cpu(
    pretend_machine, start, folder_store, tmp_path
):
    model = make_checkpoint(tmp_path / "model", "qwen3")
    await answers_from_every_tier(start, folder_store, model, pretend_machine)
    assert not pretend_machine or pretend_machine.replays


@pytest.mark.long
async def test_exact_answers_have_the_same_bits_from_every_tier(
    pretend_machine, start, folder_store, tiny_model
):
    rounds = await answers_from_every_tier(
        start, folder_store, tiny_model, pretend_machine, exact=True
    )
    assert len({tuple(tuple(each.logprobs) for each in answers) for answers in rounds}) == 1


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "gpt2"])
async def test_the_transformers_decoder_answers_as_on_the_cpu(
    pretend_machine, start, folder_store, tmp_path, family
):
    model = make_tiny(tmp_path / "model", family, max_position_embeddings=2048)
    await answers_from_every_tier(start, folder_store, model, pretend_machine)
