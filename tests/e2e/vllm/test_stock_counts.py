"""What a stock vLLM's answers are billed as cached, when the worker's own estimate is wrong."""

import asyncio

import pytest

from prefixgate_gateway.fleet import attempt
from prefixgate_worker.vllm.stock import relay
from tests.gateway.call_formats import DIALECTS
from tests.support.admin import Admin
from tests.support.readers import grpc_reader
from tests.support.scripted import scripted
from tests.support.system import GREEDY, B, eventually, tokens

pytestmark = pytest.mark.slow

PROMPT = tokens(3 * B + 1, 0)
SAMPLED = {"temperature": 1, "seed": 5, "ignore_eos": True}


@pytest.fixture
async def system(stock_vllm, start, tmp_path):
    """vLLM has PROMPT cached, and the worker has forgotten that."""
    database = f"sqlite:///{tmp_path}/usage.db"
    system = await start(vllm_url=stock_vllm.url, database_url=database)
    await system.client().warm(token_ids=PROMPT)
    forget(system)
    return system


def forget(system):
    system.workers[0].inner.engine.relay.mirror.clear()


async def billed(system, num_requests):
    """Returns the ledger's cached tokens, and how many of its requests are estimates."""

    async def written():
        rows = await Admin(system).usage()
        return sum(row.requests for row in rows) == num_requests and rows

    await eventually(lambda: not system.gateway.inner.admission.jobs)
    rows = await eventually(written)
    return sum(row.cached_tokens for row in rows), sum(row.estimated_requests for row in rows)


@pytest.mark.parametrize(
    "options",
    [
        GREEDY,
        SAMPLED,
        SAMPLED | {"presence_penalty": 2},
        {"response_format": {"type": "json_object"}},
    ],
    ids=["greedy", "sampled", "penalty", "grammar"],
)
@pytest.mark.parametrize("length", [1, 9])
async def test_an_answer_that_ends_at_a_stop_string_has_the_true_count(system, options, length):
    client = system.client()
    options = {"token_ids": PROMPT, "max_tokens": 300, "seed": 5} | options
    whole = await client.generate(**options | {"max_tokens": 12})
    stop = (await client.generate(**options | {"max_tokens": length})).text
    forget(system)
    answer = await client.generate(**options, stop=[stop.rstrip("\ufffd") or stop])
    assert answer.finish_reason == "stop"
    assert answer.token_ids == whole.token_ids[: len(answer.token_ids)]
    assert (answer.usage.cached_tokens, answer.miss_reason) == (3 * B, "none")
    assert await billed(system, 3) == (9 * B, 0)


async def test_a_paused_answer_has_the_true_count_and_the_tokens_of_its_seed(system, monkeypatch):
    options = {"token_ids": PROMPT, "max_tokens": 250, **SAMPLED}
    whole = await system.client().generate(**options)
    forget(system)
    monkeypatch.setattr(relay, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(attempt, "MAX_WINDOW_TOKENS", 16)
    call, engine = grpc_reader(system, **options), system.workers[0].inner.engine
    await eventually(lambda: [r for r in engine.requests() if r.is_paused and r.logprobs])
    await eventually(lambda: not engine.relay.admission.num_running)
    messages = [message async for message in call]
    assert [token for each in messages for token in each.token_ids] == whole.token_ids
    assert messages[-1].usage.cached_tokens == 3 * B
    assert await billed(system, 2) == (6 * B, 0)


async def test_a_cancelled_answer_is_an_estimate_and_its_row_says_so(system):
    asking = asyncio.create_task(
        system.client().generate(token_ids=PROMPT, max_tokens=250, **GREEDY)
    )
    jobs = system.gateway.inner.admission.jobs
    await eventually(lambda: any(job.has_token for job in jobs))
    asking.cancel()
    assert await billed(system, 1) == (0, 1)


async def test_an_answer_that_ends_at_its_one_call_has_the_true_count(stock_vllm, start, tmp_path):
    dialect = DIALECTS["xml"]  # No grammar can forbid a second call in this form.
    (template := tmp_path / "template.jinja").write_text(dialect.template)
    system = await start(vllm_url=stock_vllm.url, chat_template=str(template))
    tools = [{"type": "function", "function": {"name": name}} for name in ("tide", "clock")]
    chat = {"messages": [{"role": "user", "content": "The tide?"}], "tools": tools, **GREEDY}
    await system.client().generate(**chat, max_tokens=1)
    forget(system)
    with scripted(system, dialect.two_calls):
        answer = await system.client().generate(**chat, parallel_tool_calls=False, max_tokens=200)
    assert (answer.finish_reason, len(answer.tool_calls)) == ("tool_calls", 1)
    assert answer.usage.cached_tokens == (answer.usage.prompt_tokens - 1) // B * B > 0
