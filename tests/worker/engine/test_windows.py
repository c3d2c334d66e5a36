"""What a model with sliding windows holds, on a tiny model with Gemma 3's pattern of layers."""

import pytest

from prefixgate.internal.settings.worker import ComputeOptions
from prefixgate_worker.engine import status
from prefixgate_worker.engine.engine import Engine
from tests.support.checkpoints import make_tiny
from tests.support.system import B, tokens
from tests.worker.helpers import steps_until_done, submit
from tests.worker.model.driver import poisoned_runner

pytestmark = pytest.mark.slow

CHAT_TOKENS, SYSTEM_TOKENS, ANSWER_TOKENS = 16_384, 370, 24
LAYER_BYTES = 2 * 2 * 16 * 4  # of one token: keys and values, in 2 heads of 16 floats


@pytest.mark.parametrize(
    ("num_layers", "window", "num_turns"),
    [
        pytest.param(26, 512, 16, id="1B, 16 turns"),
        pytest.param(26, 512, 1, id="1B, 1 turn", marks=pytest.mark.long),
        pytest.param(62, 1024, 1, id="27B, 1 turn", marks=pytest.mark.long),
        pytest.param(62, 1024, 16, id="27B, 16 turns", marks=pytest.mark.long),
        pytest.param(62, 1024, 64, id="27B, 64 turns", marks=pytest.mark.long),
    ],
)
async def test_a_long_chat_takes_a_third_of_its_whole_kv(tmp_path, num_layers, window, num_turns):
    kinds = [*["sliding_attention"] * 5, "full_attention"] * num_layers
    shape = {"num_hidden_layers": num_layers, "layer_types": kinds[:num_layers]}
    sizes = {"sliding_window": window, "max_position_embeddings": 2 * CHAT_TOKENS}
    runner = poisoned_runner(make_tiny(tmp_path, "gemma3_text", **shape, **sizes), num_blocks=1100)
    engine, chat = Engine(runner, B, ComputeOptions(step_tokens=512)), []

    for turn in range(1, num_turns + 1):
        before = len(chat)
        chat += tokens(turn * CHAT_TOKENS // num_turns - ANSWER_TOKENS - before, turn)
        hints = {"instruction_tokens": SYSTEM_TOKENS, "history_tokens": len(chat) - 3}
        request = submit(engine, "a", chat, ANSWER_TOKENS, B, **hints, is_question=True)
        await steps_until_done(engine, request)
        assert request.finish_reason and request.cached_tokens >= before - B
        chat = [*request.tokens]

    held = engine.kv.quotas.held("a") * runner.block_bytes
    print(f"{held / (CHAT_TOKENS * num_layers * LAYER_BYTES):.3f} of the whole KV")
    assert held <= CHAT_TOKENS * num_layers * LAYER_BYTES / 3
    assert status.cache_status(engine, "a").held_tokens <= CHAT_TOKENS / 3
