"""Several models behind one gateway. The two here have one tokenizer, which is the hard case."""

import json

import grpc
import httpx
import pytest

from prefixgate import Error, Model
from prefixgate.internal.config.errors import ConfigError
from prefixgate.v1.gateway_pb2 import GenerateRequest
from prefixgate_gateway.request import shape
from prefixgate_gateway.serving import public_prefixes
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.cli import run_against
from tests.support.models import twin, without_a_template
from tests.support.system import ADMIN, GREEDY, B, cached, eventually, key_of, tokens, write_tenants

Code = grpc.StatusCode
PROMPT = tokens(4 * B + 1, 1)
RULES = [{"role": "system", "content": "Answer politely and briefly. " * 7}]
PUBLIC = [{"name": "rules", "messages": RULES}]
CHAT = [*RULES, {"role": "user", "content": "Hello"}]
REQUESTS = "prefixgate_requests_total"
EMPTY = "prefixgate_empty_public_prefixes"


@pytest.fixture
def models(tiny_model, tmp_path):
    return {"small": tiny_model, "large": twin(tiny_model, tmp_path / "large")}


@pytest.fixture
def template(tmp_path):
    def template(text):
        (tmp_path / "template.jinja").write_text(text)
        return tmp_path / "template.jinja"

    return template


async def refusal(call):
    with pytest.raises(Error) as caught:
        await call
    return caught.value.code, caught.value.message


async def chat(client, model):
    return (await client.generate(messages=CHAT, model=model, max_tokens=1)).usage


def http(system):
    headers = {"authorization": f"Bearer {key_of('a')}"}
    return httpx.AsyncClient(base_url=system.http_url, headers=headers, trust_env=False)


def logged(capsys, event):
    return [line for line in capsys.readouterr().out.splitlines() if f"] {event} " in line]


async def test_each_model_has_its_own_workers_and_cache_and_an_alias_shares_them(start, models):
    system = await start(models=models, model_alias="best=large")
    client, (small, large) = system.client(), system.workers
    assert [await cached(client, PROMPT, model=name) for name in (None, "small")] == [0, 4 * B]
    assert large.engine.stats.steps == 0
    steps = small.engine.stats.steps
    assert [await cached(client, PROMPT, model=name) for name in ("best", "large")] == [0, 4 * B]
    await client.warm(token_ids=tokens(2 * B, 2), model="best")
    assert await cached(client, [*tokens(2 * B, 2), 5], model="large") == 2 * B
    assert small.engine.stats.steps == steps
    assert await refusal(cached(client, PROMPT, model="Large")) == (
        Code.NOT_FOUND,
        "unknown model; this deployment serves small, large, best",
    )

    # Even the hashes differ, so no mistake in routing could make one model's block hit.
    keys = {
        model.prompts.prepare("a", GenerateRequest(token_ids=PROMPT), []).private_hashes[0]
        for model in system.gateway.inner.models
    }
    assert len(keys) == 2
    assert await client.purge() == (4 + 4 + 2) * B
    assert [await cached(client, PROMPT, model=name) for name in models] == [0, 0]
    await system.settled()


async def test_both_apis_list_models_and_aliases_and_an_answer_names_the_model(start, models):
    system = await start(models=models, model_alias="org/best=large")
    assert await system.client().models() == [
        Model("small", 256 * B, B, None),
        Model("large", 256 * B, B, None),
        Model("org/best", 256 * B, B, "large"),
    ]
    async with http(system) as web:
        listed = (await web.get("/v1/models")).json()["data"]
        assert [(each["id"], each.get("alias_of")) for each in listed] == [
            ("small", None),
            ("large", None),
            ("org/best", "large"),
        ]
        assert (await web.get("/v1/models/org/best")).json() == listed[2]
        for asked, answered in [("org/best", "large"), (None, "small")]:
            body = {"model": asked, "messages": CHAT, "max_tokens": 1}
            assert (await web.post("/v1/chat/completions", json=body)).json()["model"] == answered


async def test_a_model_without_workers_affects_no_other(start, models):
    system = await start(models=models, workers=0, gateways=0)
    worker = await system.add_worker("large")
    await system.add("gateways", worker_addresses=worker.address)
    await system.serving(1)
    client = system.client()
    assert await refusal(cached(client, PROMPT)) == (
        Code.UNAVAILABLE,
        "no worker is available (none found)",
    )
    assert await cached(client, PROMPT, model="large") == 0
    assert [model.context_tokens for model in await client.models()] == [0, 256 * B]
    assert (await client.cache_status()).missing_workers == 0
    assert system.gateway.inner.models.max_values == shape.max_values(256 * B)
    async with http(system) as web:
        assert (await web.get("/health")).status_code == 200
    await system.settled()
    assert await client.purge() == 4 * B


async def test_a_lost_worker_fails_only_its_model_but_no_purge_can_succeed(start, models):
    system = await start(models=models)
    client, (small, large) = system.client(), system.workers
    await cached(client, PROMPT)
    await large.stop()
    known = system.gateway.inner.registry.workers[large.address]
    await eventually(lambda: "unreachable" in str(known.problem))
    assert await refusal(cached(client, PROMPT, model="large")) == (
        Code.UNAVAILABLE,
        "no worker is available (unreachable)",
    )
    assert await cached(client, PROMPT) == 4 * B
    status = await client.cache_status()
    assert [each.missing_workers for each in (status, *status.models)] == [1, 0, 1]
    assert {
        (sample.labels["model"], sample.labels["state"])
        for sample in await system.gateway.samples()
        if sample.name == "prefixgate_model_workers" and sample.value == 1
    } == {("small", "serving"), ("large", "not_serving")}
    code, message = await refusal(client.purge())
    assert code == Code.UNAVAILABLE and "the purge is incomplete" in message
    assert not small.engine.kv.pool.holdings


async def test_one_set_of_limits_covers_all_models(start, models):
    system = await start(models=models, tenants={"a": {"tokens_per_minute_per_gateway": 70}})
    await cached(system.client(), PROMPT, model="small")
    code, _ = await refusal(cached(system.client(), PROMPT, model="large"))
    assert code == Code.RESOURCE_EXHAUSTED
    rejections = "prefixgate_rejections_total"
    assert [await system.gateway.metric(rejections, model=name) for name in models] == [0, 1]


async def test_metrics_and_the_log_name_the_model_and_never_the_callers_word(start, models, capsys):
    system = await start(models=models, model_alias="best=large")
    client, metric = system.client(), system.gateway.metric
    for name in ("best", "large", "small"):
        await cached(client, PROMPT, model=name)
    await refusal(cached(client, PROMPT, model="my-secret"))
    await refusal(cached(system.client("nobody"), PROMPT))
    assert [await metric(REQUESTS, model=name) for name in (*models, "_unknown")] == [1, 2, 2]
    hits = [await metric("prefixgate_cached_tokens_total", model=name) for name in models]
    assert hits == [0, 4 * B]
    assert await metric("prefixgate_time_to_first_token_seconds_count", model="large") == 2
    assert await metric("prefixgate_workers", state="serving") == 2
    labels = {sample.labels.get("model") for sample in await system.gateway.samples()}
    assert labels == {None, *models, "_unknown"}
    for name, worker in zip(models, system.workers, strict=True):
        assert await worker.metric("prefixgate_worker_info", model=name) == 1
    lines = logged(capsys, "generate")
    assert ["model=large" in line for line in lines[:3]] == [True, True, False]
    assert "model=small" in lines[2] and "my-secret" not in "".join(lines)


async def test_with_one_model_every_request_counts_under_its_name(start):
    system = await start()
    await refusal(cached(system.client(), PROMPT, model="other"))
    await refusal(cached(system.client("nobody"), PROMPT))
    assert await system.gateway.metric(REQUESTS, model="tiny") == 2
    assert {sample.labels.get("model") for sample in await system.gateway.samples()} == {
        None,
        "tiny",
    }


async def test_status_shows_each_models_part(start, models):
    system = await start(models=models, model_alias="best=large")
    client = system.client()
    await cached(client, tokens(B + 1, 2))
    for _ in range(2):
        await cached(client, PROMPT, model="best")
    status = await client.cache_status()
    assert (status.held_tokens, status.cached_tokens) == (5 * B, 4 * B)
    assert [(m.model, m.held_tokens, m.cached_tokens) for m in status.models] == [
        ("small", B, 0),
        ("large", 4 * B, 4 * B),
    ]
    table = (await run_against(system, key_of(ADMIN), "status")).stdout
    rows = [line.split() for line in table.splitlines()]
    assert ["large", "49.2%", "49.2%", "130"] in rows
    assert ["large", "64", "0"] in [row[:3] for row in rows]
    for name, worker in zip(models, system.workers, strict=True):
        assert rows[rows.index(["Workers", "of", name]) + 3][1] == worker.address


@pytest.mark.slow
async def test_the_commands_take_a_model(start, models):
    system = await start(models=models)
    options = ("--model", "large", "--max-tokens", 1)
    assert (await run_against(system, key_of("a"), "generate", "Hi", *options)).returncode == 0
    options = ("--model", "large", "--other-api-key", key_of("b"), "--rounds", 10, "--words", 20)
    report = json.loads(
        (await run_against(system, key_of("a"), "audit", *options, "--json")).stdout
    )
    assert report["arms"]["own"]["hits"] == 10
    [own] = json.loads((await run_against(system, key_of("a"), "status", "--json")).stdout)[
        "tenants"
    ]
    assert [(m["model"], m["prompt_tokens"] > 0) for m in own["models"]] == [
        ("small", False),
        ("large", True),
    ]


async def test_each_model_has_its_own_template_and_block_size(start, models, template):
    system = await start(models=models, workers=0, gateways=0, public_prefixes=PUBLIC)
    workers = [await system.add_worker("small"), await system.add_worker("large", block_size=5)]
    await system.add(
        "gateways",
        worker_addresses=",".join(worker.address for worker in workers),
        block_size="large=5",
        chat_template=f"large={template('{{ greeting * times }}' + CHAT_TEMPLATE)}",
        template_option=["greeting=Good day. ", "large:times=3"],
    )
    await system.serving(2)
    assert [worker.engine.stats.computed_tokens for worker in workers] == [208, 240]
    client = system.client()
    small, large = [await chat(client, name) for name in models]
    assert (small.cached_tokens, large.cached_tokens) == (208, 240)
    assert large.prompt_tokens == small.prompt_tokens + 30
    assert [await cached(client, PROMPT[:9], model="large") for _ in range(2)] == [0, 5]
    assert workers[1].engine.stats.reused_blocks["planned"] == 1


async def test_a_model_samples_by_its_own_defaults_only_if_told_to(start, models, tmp_path):
    (models["large"] / "generation_config.json").write_text('{"temperature": 0}')
    models["small"] = twin(models["large"], tmp_path / "small")
    client = (await start(models=models, sampling_defaults="large=model")).client()

    async def answer(model, **options):
        options = {"max_tokens": 8, "ignore_eos": True, "seed": 1} | options
        return (await client.generate(token_ids=PROMPT, model=model, **options)).token_ids

    assert await answer("large") == await answer("large", **GREEDY)
    assert await answer("small") == await answer("large", temperature=1) != await answer("large")


async def test_a_template_that_defeats_the_cache_is_reported(start, models, template, capsys):
    dated = template("{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    system = await start(models=models, workers=0, chat_template=f"large={dated}")
    [line] = logged(capsys, "chat template problem")
    assert "warning" in line and "model=large" in line and "--template-option" in line
    samples = await system.gateway.samples()
    assert [(s.labels, s.value) for s in samples if s.name == "prefixgate_template_problem"] == [
        ({"model": "large", "cause": "date"}, 1)
    ]


async def test_a_prefix_that_is_empty_on_one_model_is_reported_once_and_stops_no_other(
    start, tiny_model, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(public_prefixes, "_RENDER_AGAIN_SECONDS", 0.05)
    models = {"base": without_a_template(tiny_model, tmp_path / "base"), "chat": tiny_model}
    system = await start(models=models, public_prefixes=PUBLIC)
    client, metric = system.client(), system.gateway.metric
    assert (await chat(client, "chat")).cached_tokens == 208
    assert await cached(client, PROMPT, model="base") == 0
    assert [await metric(EMPTY, model=name) for name in models] == [1, 0]
    [line] = logged(capsys, "public prefix is empty")
    assert "model=base" in line and "prefix=rules" in line and "no chat template" in line

    short = {"name": "short", "messages": [{"role": "user", "content": "Hi"}]}
    write_tenants(system.tenants_file, {"c": {}}, [*PUBLIC, short])
    await eventually(lambda: "c" in system.gateway.inner.access.accounts)
    assert [await metric(EMPTY, model=name) for name in models] == [2, 1]
    lines = logged(capsys, "public prefix is empty")
    assert ["prefix=short" in line for line in lines] == [True, True]


async def test_a_prefix_that_every_model_rejects_is_the_files_fault(start, models, template):
    strict = template(
        "{% if messages[0].content | length > 99 %}{{ raise_exception('Too long') }}{% endif %}"
        + CHAT_TEMPLATE
    )
    with pytest.raises(ConfigError, match=r"public prefix 'rules': .*Too long"):
        await start(models=models, workers=0, public_prefixes=PUBLIC, chat_template=strict)
