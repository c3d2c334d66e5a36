"""Stock vLLM servers that differ in their weights or in their flags."""

import contextlib
import json

import pytest
from structlog.testing import capture_logs

from prefixgate import Error
from tests.support.checkpoints import make_checkpoint
from tests.support.system import GREEDY, eventually, parse_metrics
from tests.support.vllm.real import Vllm
from tests.support.vllm.variants import VARIANTS

pytestmark = pytest.mark.long

SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": [1, 2]}}}


async def test_other_weights_under_one_name_get_no_traffic_but_other_rounding_does(
    start, tiny_model, tmp_path
):
    tuned, name = make_checkpoint(tmp_path, seed=1), ("--served-model-name", "tiny")
    servers = [
        Vllm(tuned, *name, plugin=False),
        Vllm(tiny_model, *name, plugin=False),
        Vllm(tiny_model, *name, "--dtype", "bfloat16", plugin=False),
    ]
    async with contextlib.AsyncExitStack() as stack:
        system = await start(vllm_url=servers[0].url, workers=0, gateways=0)
        for server in servers:
            await stack.enter_async_context(server.running())
            await system.add("workers", vllm_url=server.url)
        other, exact, rounded = (w.inner.engine.status().weights_probe for w in system.workers)
        assert other != exact != rounded
        await system.add("gateways", worker_addresses=",".join(w.address for w in system.workers))
        await system.serving(2)

        async def problems():
            listed = (await system.admin("ListWorkers")).workers
            found = {each.address: each.problem for each in listed if each.problem}
            return all("other weights" in why for why in found.values()) and found

        assert [*await eventually(problems)] == [system.workers[0].address]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model whose last two tokens are <think> and </think>."""
    from transformers import AutoTokenizer

    folder = make_checkpoint(tmp_path_factory.mktemp("thinker"), vocab_size=261)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
async def test_a_reasoning_parser_that_suspends_grammars_is_named(start, thinker, parser):
    async with Vllm(thinker, "--reasoning-parser", parser, plugin=False).running() as vllm:
        with capture_logs() as logs:
            system = await start(vllm_url=vllm.url, model=thinker)
        [advice] = [log["error"] for log in logs if "--reasoning-parser" in log.get("error", "")]
        with pytest.raises(Error, match="--structured-outputs-config"):
            await system.client().generate("<think>", response_format=SCHEMA)
    assert '{"backend": "guidance", "enable_in_reasoning": true}' in advice


async def test_with_the_advised_flag_a_schema_holds_beside_a_reasoning_parser(start, thinker):
    config = '{"backend": "guidance", "enable_in_reasoning": true}'
    flags = ("--reasoning-parser", "qwen3", "--structured-outputs-config", config)
    async with Vllm(thinker, *flags, plugin=False).running() as vllm:
        client = (await start(vllm_url=vllm.url, model=thinker)).client()
        answer = await client.generate("<think>", response_format=SCHEMA, max_tokens=50)
    assert json.loads(answer.text) == [1, 2]


async def test_what_shifts_logits_works_with_speculative_decoding(start, tiny_model, release):
    _, flags = VARIANTS["ngram"]
    async with Vllm(tiny_model, *flags, plugin=False, release=release).running() as vllm:
        client = (await start(vllm_url=vllm.url)).client()

        async def ask(**options):
            return (await client.generate(token_ids=[50] * 20, max_tokens=16, **options)).token_ids

        assert await ask(logit_bias={50: 100}, **GREEDY) == [50] * 16
        assert 50 not in await ask(logit_bias={50: -100}, **GREEDY)  # as tool_choice "none" does
        assert len(await ask(logit_bias={50: 100}, stop_token_ids=[50], min_tokens=9)) == 10
        assert await ask(min_p=1, temperature=1, ignore_eos=True) == await ask(**GREEDY)
        samples = parse_metrics(await vllm.fetch("/metrics"))
    assert sum(s.value for s in samples if s.name == "vllm:spec_decode_num_accepted_tokens_total")
