"""Several models in the chart: a worker group for each, and what the gateways are told."""

import json
import re

import pytest

from prefixgate.internal.settings.gateway import ServedModelOptions
from prefixgate_cli.common.options import variable
from tests.deploy.chart import (
    COMMIT,
    EVERYTHING,
    MODELS,
    Failed,
    by_part,
    env,
    expand,
    part_of,
    pods,
    render,
    selects,
    workloads,
)
from tests.deploy.hook import check

pytestmark = pytest.mark.slow

GROUPS = {"worker", "worker-large-8b", "worker-idle"}
EXTERNAL = {"enabled": True, "metrics": [{"type": "External"}]}


@pytest.fixture
def values(tmp_path):
    def values(**content):
        (file := tmp_path / "values.yaml").write_text(json.dumps(content))
        return "-f", file

    return values


@pytest.fixture(scope="module")
def objects():
    return render(*EVERYTHING, *MODELS)


def container(pod):
    return pod["spec"]["containers"][0]


def test_each_object_of_a_group_takes_that_group_alone(objects):
    templates = [each["spec"]["template"] for each in by_part(objects, "Deployment").values()]
    services = by_part(objects, "Service").values()
    for kind, selector, among, groups in [
        ("Deployment", lambda spec: spec["selector"]["matchLabels"], templates, GROUPS),
        ("Service", lambda spec: spec["selector"], templates, GROUPS),
        ("NetworkPolicy", lambda spec: spec["podSelector"]["matchLabels"], templates, GROUPS),
        ("ServiceMonitor", lambda spec: spec["selector"]["matchLabels"], services, GROUPS),
        (
            "PodDisruptionBudget",
            lambda spec: spec["selector"]["matchLabels"],
            templates,
            GROUPS - {"worker-idle"},
        ),
    ]:
        taken = {
            part: [part_of(other) for other in among if selects(selector(each["spec"]), other)]
            for part, each in by_part(objects, kind).items()
        }
        assert taken == {part: [part] for part in {"gateway", "cache-service", *groups}}, kind

    scalers = by_part(objects, "HorizontalPodAutoscaler")
    assert {
        each["spec"]["scaleTargetRef"]["name"]: each["spec"]["maxReplicas"]
        for part, each in scalers.items()
        if part in GROUPS
    } == {"pg-prefixgate-worker": 4, "pg-prefixgate-worker-large-8b": 9}


def test_a_group_has_its_own_values_and_otherwise_those_of_worker(objects):
    deployments = by_part(objects, "Deployment")
    first, large, idle = (
        deployments[part]["spec"] for part in ("worker", "worker-large-8b", "worker-idle")
    )
    assert "replicas" not in large and idle["replicas"] == 0
    first, large, idle = (each["template"] for each in (first, large, idle))
    assert large["spec"]["nodeSelector"] == {"size": "large"}
    assert idle["spec"]["nodeSelector"] == first["spec"]["nodeSelector"] == {"pool": "gpu"}
    resources = {"requests": {"memory": "1Gi"}, "limits": {"nvidia.com/gpu": 1}}
    assert container(large)["resources"] == resources
    names = ("MODEL", "REVISION", "BLOCK_SIZE", "KV_BLOCKS", "THREADS", "DECODER")
    assert [[env(pod).get(f"PREFIXGATE_{n}") for n in names] for pod in (first, large, idle)] == [
        ["/models/tiny", "main", "8", "256", "1", None],
        ["/models/large", None, "4", "128", "1", "native"],
        ["/models/large", "v2", "8", "256", "1", None],
    ]


def test_an_empty_value_replaces_one_of_worker_and_the_first_group_can_differ_too(values):
    own = {"gpus": 0, "tolerations": [], "options": {"kv-blocks": None}}
    rendered = pods(
        *values(
            worker={"options": {"kv-blocks": 9}},
            model={"worker": own},
            extraModels=[{"id": "b"}, {"id": "c", "worker": own}],
        )
    )
    for part in ("worker", "worker-c"):
        assert "nvidia" not in json.dumps(rendered[part])
        assert "PREFIXGATE_KV_BLOCKS" not in env(rendered[part])
    assert env(rendered["worker-b"])["PREFIXGATE_DEVICE"] == "cuda"
    assert env(rendered["worker-b"])["PREFIXGATE_KV_BLOCKS"] == "9"


def test_the_order_of_extra_models_changes_no_worker(values):
    models = [{"id": "b"}, {"id": "c"}]
    before, after = pods(*values(extraModels=models)), pods(*values(extraModels=models[::-1]))
    assert {part for part in before if before[part] != after[part]} == {"gateway"}


def test_a_models_claim_and_token_reach_its_workers_and_the_gateways(values):
    folder = {"id": "/models/b", "existingClaim": "mine"}
    gated = {"id": "c", "tokenSecret": {"name": "hub"}}
    rendered = pods(*values(extraModels=[folder, gated]))
    for text, parts in {
        '"claimName": "mine"': {"gateway", "worker-b"},
        '"mountPath": "/models"': {"gateway", "worker-b"},
        '{"name": "hub", "key": "token"}': {"gateway", "worker-c"},
    }.items():
        assert {part for part, pod in rendered.items() if text in json.dumps(pod)} == parts


@pytest.mark.parametrize(
    "extra",
    [[], [{"id": "a", "name": "a:1", "revision": "r2"}], [{"id": "b c,d", "name": "a"}]],
    ids=["alone", "same-id", "named-as-an-id"],
)
def test_a_gateway_reads_each_models_options_as_they_were_written(values, extra):
    variables = {"text": "true", "flag": False, "big": 10**7, "more": ["a=b:c\n\x85$(HOME)", {}]}
    model = {"id": "a", "name": "a:1:2", "revision": "r1", "samplingDefaults": "model"}
    model["templateOptions"] = variables
    objects = render(*values(model=model, extraModels=extra, modelAliases={"x": "a:1:2"}))
    [branches] = by_part(objects, "ConfigMap").values()
    given = env(workloads(objects)["gateway"]["spec"]["template"])
    options = {
        name: expand(given.get(variable(name), ""), branches["data"])
        for name in ServedModelOptions.model_fields
    }
    assert [
        (m.source, m.name, m.revision, m.sampling_defaults, m.template_options, m.aliases)
        for m in ServedModelOptions(**options).served()
    ] == [
        ("a", "a:1:2", "r1", "model", variables, ("x",)),
        *(
            (each["id"], each["name"], each.get("revision", "main"), "openai", {}, ())
            for each in extra
        ),
    ]


def test_a_chat_template_arrives_whole_and_an_edit_rolls_only_the_gateways(values):
    text = '  {{ "é\\n" }}\t\r\n---\n{% if x %}\x85\u2028$(HOME){% endif %}\n\n'
    objects = render(*values(model={"revision": COMMIT, "chatTemplate": text}))
    [config] = by_part(objects, "ConfigMap").values()
    assert config["data"] == {"worker.jinja": text}
    before, after = (pods(*values(model={"chatTemplate": each})) for each in (text, text + "."))
    assert {part for part in before if before[part] != after[part]} == {"gateway"}


def test_workers_are_told_their_models_name(values):
    """So that old and new workers both serve while `model.id` changes under one name."""
    found = pods(*values(model={"id": "a", "name": "first"}, extraModels=[{"id": "a"}]))
    assert env(found["worker"])["PREFIXGATE_MODEL_NAME"] == "first"
    assert "PREFIXGATE_MODEL_NAME" not in env(found["worker-a"])


@pytest.mark.parametrize(
    ("extra", "others", "message"),
    [
        ([{"name": "b"}], {}, "missing property 'id'"),
        ([{"id": "b", "replicas": 2}], {}, "'replicas' not allowed"),
        ([{"id": "b", "worker": {"gpus": 2}}], {}, "extraModels[0].worker.gpus is 2"),
        (
            [{"id": "b", "worker": {"options": {"decoder": "x"}}}],
            {},
            "worker-b: error: --decoder",
        ),
        ([{"id": "b", "samplingDefaults": "vllm"}], {}, "--sampling-defaults for b: must be"),
        ([{"id": "b", "blockSize": 0}], {}, "worker-b: error: --block-size: must be greater"),
        ([{"id": "b", "group": "B_1"}], {}, "extraModels/0/group"),
        ([{"id": "b"}], {"model": {"name": "b"}}, 'model and extraModels[0] are both called "b"'),
        ([{"id": "x/b.1"}, {"id": "y/B-1"}], {}, "both be named pg-prefixgate-worker-b-1"),
        ([{"id": "b", "name": "模型"}], {}, "no letter or digit to name its workers by"),
        ([{"id": "b" * 43}], {}, "Set a shorter extraModels[0].group"),
        ([{"id": "b\nc"}], {}, "extraModels[0].id has a line break"),
        ([], {"model": {"revision": "a\rb"}}, "model.revision has a line break"),
        ([{"id": "b", "name": "b=c"}], {}, "extraModels[0].name must have no ="),
        ([{"id": "b", "name": "b "}], {}, "no space at either end"),
        ([{"id": "/models/b"}], {}, "needs both extraModels[0].existingClaim"),
        (
            [{"id": f"/models/{each}", "existingClaim": each} for each in "bc"],
            {},
            "extraModels[1].existingClaim differs from extraModels[0].existingClaim",
        ),
        (
            [{"id": "b", "tokenSecret": {"name": "two"}}],
            {"model": {"tokenSecret": {"name": "one"}}},
            "extraModels[0].tokenSecret differs from model.tokenSecret",
        ),
        ([{"id": "b", "chatTemplate": "./chat.jinja"}], {}, "is not a Jinja template"),
        ([{"id": "b", "chatTemplate": "{% if messages %}"}], {}, "template is broken at line 1"),
        ([{"id": "b", "templateOptions": {"a-b": 1}}], {}, "'b:a-b=1' is not KEY=VALUE"),
        ([{"id": "b", "templateOptions": {"a=b": 1}}], {}, "templateOptions must have no ="),
        (
            [{"id": "b", "worker": {"autoscaling": {"minReplicas": 5}}}],
            {},
            "extraModels[0].worker.autoscaling.minReplicas is above",
        ),
        ([{"id": "b"}], {"worker": {"autoscaling": EXTERNAL}}, "on another model's load"),
        (
            [{"id": "b"}],
            {"modelAliases": {"x": "c"}},
            "--model-alias: 'c' is not one of the",
        ),
        ([{"id": "b"}], {"modelAliases": {"b": "b"}}, "'b' is already the name of a model"),
        ([{"id": "b"}], {"modelAliases": {"x\ny": "b"}}, "modelAliases has a line break"),
        ([{"id": "b"}], {"modelAliases": {"x": "b\ny=b"}}, "modelAliases.x has a line break"),
        ([{"id": "b"}], {"modelAliases": {"x=y": "b"}}, "modelAliases must have no ="),
        (
            [{"id": "b", "name": each} for each in "cd"],
            {"modelAliases": {"x": "b"}},
            "several models are 'b'",
        ),
    ],
)
def test_a_mistake_is_refused_by_name(values, extra, others, message):
    with pytest.raises(Failed, match=re.escape(message)):
        check(*values(extraModels=extra, **others))
