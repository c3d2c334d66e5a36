"""The pod of `helm test`. test_chart_pods.py runs it against a release's services."""

import json

import pytest

from tests.deploy.chart import (
    EVERYTHING,
    MODELS,
    VLLM,
    Failed,
    by_part,
    env,
    render,
    render_hook,
    selects,
)
from tests.deploy.hook import helm_with_hook
from tests.deploy.vllm_pod import STOCK

pytestmark = pytest.mark.slow


def pod(*values):
    return render_hook(*values, part="test")["Pod"]


def arguments(*values):
    return pod(*values)["spec"]["containers"][0]["args"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [("tenants.existingSecret=mine", "test.keySecret.name"), ("worker.replicas=0", "no model has")],
)
def test_a_test_that_cannot_run_fails_and_names_the_value(namespace, setting, message):
    namespace.helm("install", "--set", setting)
    with pytest.raises(Failed, match=message):
        helm_with_hook(namespace, "test")


def test_it_tries_each_model_that_has_workers():
    models = [each for each in arguments(*EVERYTHING, *MODELS) if "model" in each]
    assert models == ["--request-model=tiny", "--request-model=acme/Large:8B"]


def test_it_purges_unless_a_stock_vllm_would_fail_the_purge():
    waived = (*VLLM, *STOCK, "--set", "gateway.options.purge-without-erasing=true")
    skips = ["--skip-purge" in arguments(*each) for each in ((), VLLM, (*VLLM, *STOCK), waived)]
    assert skips == [False, False, True, False]


def test_it_gets_the_gateways_ca_and_not_their_key():
    assert env(pod(*EVERYTHING))["PREFIXGATE_TLS_SERVER_NAME"] == "llm.test"
    [volume] = pod(*EVERYTHING)["spec"]["volumes"]
    assert [item["key"] for item in volume["secret"]["items"]] == ["ca.crt"]
    public = pod(*EVERYTHING, "--set", "tls.gateway.privateCA=false")
    assert "PREFIXGATE_TLS_SERVER_NAME" in env(public) and "ca.crt" not in json.dumps(public)


def test_the_gateways_policy_admits_it_beside_the_named_callers():
    [api, _] = by_part(render(*EVERYTHING), "NetworkPolicy")["gateway"]["spec"]["ingress"]
    named, own = api["from"]
    assert "namespaceSelector" in named and selects(own["podSelector"]["matchLabels"], pod())
