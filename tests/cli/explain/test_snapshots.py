"""With --snapshot-tokens, `explain` predicts the hits of a model that keeps a state."""

import json
from functools import partial

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate_cli.explain.command import explain_file
from prefixgate_cli.explain.report import as_text
from prefixgate_gateway.model.tokenizer import Tokenizer
from prefixgate_worker.engine import native
from prefixgate_worker.model_free import ModelFreeRunner
from prefixgate_worker.runner import StateShape
from tests.cli.explain.test_command import served_hit_rate
from tests.support.logs import RULES, chat, question
from tests.support.system import B


def bodies():
    """Questions about one document, and a chat of several turns."""
    document, turns = "The harbour dries at low water. " * 20, []
    yield from (chat(RULES, document + question(n)) for n in range(4))
    for n in range(6):
        turns.append({"role": "user", "content": question(n)})
        yield {"messages": [{"role": "system", "content": RULES}, *turns]}
        turns.append({"role": "assistant", "content": f"Answer {n}, at some length. " * 3})


async def test_the_prediction_is_what_a_worker_does(start, tiny_model, tmp_path, monkeypatch):
    log, tokenizer = tmp_path / "log.jsonl", Tokenizer(Checkpoint(tiny_model))
    requests = [body | {"max_tokens": 1} for body in bodies()]
    log.write_text("".join(json.dumps(body) + "\n" for body in requests))
    dense, report = (explain_file(log, tokenizer, B, snapshot_tokens=n) for n in (0, 5 * B))
    assert report["cached_tokens"] < dense["cached_tokens"] - 600, "the document missed once"
    assert "snapshots worth" in as_text(report) and "snapshots" not in as_text(dense)

    runner = partial(ModelFreeRunner, state_shape=StateShape(state_pages=5))
    monkeypatch.setattr(native, "ModelFreeRunner", runner)
    system = await start(kv_blocks=2000)
    assert await served_hit_rate(system, "a", requests) == report["hit_rate"]
    held = report["tokens_in_blocks"] + report["tokens_in_snapshots"]
    assert system.engine.kv.quotas.held("a") * B == held
