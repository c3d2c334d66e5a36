"""All pods load one commit of a hub model, on a real API server and with a mock hub."""

import http.server
import itertools
import json
import re
import shutil
import threading

import pytest
from huggingface_hub import constants

from prefixgate.internal.runtime import kubernetes
from prefixgate.internal.settings.gateway import ServedModelOptions
from prefixgate_cli.common.options import variable
from tests.deploy.chart import COMMIT, EVERYTHING, Failed, pods, render_hook, workloads
from tests.deploy.hook import helm_with_hook
from tests.deploy.node import Inputs
from tests.support import cli
from tests.support.ports import free_port

pytestmark = pytest.mark.slow

A, B, C = ("a" * 40, "b" * 40, "c" * 40)
SMALL = ("--set", "model.id=acme/small,check.enabled=false")
LARGE = "extraModels[0].id=acme/large,extraModels[0].revision=v2"
BOTH = (*SMALL, "--set", f"{LARGE},extraModels[0].worker.vllm.enabled=true")


@pytest.fixture
def hub(monkeypatch):
    """Maps each (model, revision) to its commit. acme/gated needs the token `hub-token`."""
    commits = {("acme/small", "main"): A, ("acme/large", "v2"): B}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked = re.fullmatch(r"/api/models/(.+)/revision/([^?]+)\??.*", self.path)
            commit = asked and commits.get(asked.groups())
            if "gated" in self.path and self.headers["Authorization"] != "Bearer hub-token":
                commit = None
            self.send_response(200 if commit else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "model", "sha": commit}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield commits
        server.shutdown()


@pytest.fixture
def revisions(namespace, tmp_path):
    """Returns what a pod that starts now would load: {model: the revisions of its containers}."""
    names = map(str, itertools.count())

    def revisions(deployments=None):
        inputs, found = Inputs(tmp_path, namespace.secrets(), namespace.config_maps()), {}
        for part, workload in workloads(deployments or namespace.list("deployments")).items():
            if part in ("cache-service", "redis"):
                continue
            spec = workload["spec"]["template"]["spec"]
            _, env = inputs.prepare(next(names), spec, spec["containers"][0])
            given = {name: env[variable(name)] for name in ("model", "revision")}
            for model in ServedModelOptions(**given).served():
                found.setdefault(model.source, []).append(model.revision)
            for vllm in spec.get("initContainers", [])[1:]:
                argv, _ = inputs.prepare(next(names), spec, vllm)
                found[given["model"]] += re.findall(r"--revision=(\S+)", " ".join(argv))
        return found

    return revisions


def test_pods_keep_the_first_commit_when_the_hub_moves_on(namespace, hub, revisions):
    helm_with_hook(namespace, "install", *BOTH)
    pinned = {"acme/small": [A, A], "acme/large": [B, B, B]}
    assert revisions() == pinned

    hub.clear()  # An upgrade does not even ask.
    helm_with_hook(namespace, "upgrade", *BOTH, "--set", "logLevel=debug")
    assert revisions() == pinned


@pytest.mark.parametrize("mode", ["--server-side=true", "--server-side=false"])
@pytest.mark.long
def test_the_operator_changes_the_revision_rolls_back_and_uninstalls(
    namespace, hub, revisions, mode
):
    helm_with_hook(namespace, "install", mode, *SMALL)
    hub["acme/small", "main"] = hub["acme/gated", "main"] = C
    namespace.create("secrets", "hub", stringData={"token": "hub-token"})
    gated = ("--set", "model.id=acme/gated,model.tokenSecret.name=hub")
    helm_with_hook(namespace, "upgrade", *SMALL, *gated)
    assert revisions() == {"acme/gated": [C, C]}

    namespace.helm("upgrade", *SMALL, "--set", f"model.revision={B}", hooks=True)
    assert revisions() == {"acme/small": [B, B]}
    helm_with_hook(namespace, "rollback", 1)
    assert revisions() == {"acme/small": [A, A]}

    namespace.helm("uninstall")
    assert not namespace.config_maps()
    assert [each["metadata"]["name"] for each in namespace.list("serviceaccounts")] == ["default"]


def test_old_pods_can_restart_during_an_upgrade_to_a_commit(namespace, hub, revisions):
    helm_with_hook(namespace, "install", *SMALL)
    old = namespace.list("deployments")
    namespace.helm("upgrade", *SMALL, "--set", f"model.revision={B}")
    assert revisions(old) == {"acme/small": [A, A]}


def test_a_revision_that_the_hub_lacks_is_refused_before_any_change(namespace, hub):
    with pytest.raises(Failed, match="the hub gave no commit for acme/small@typo"):
        helm_with_hook(namespace, "install", *SMALL, "--set", "model.revision=typo")
    assert not namespace.list("deployments,configmaps")


def test_without_hooks_pods_load_the_branch(namespace, revisions):
    namespace.helm("install", *BOTH)
    assert revisions() == {"acme/small": ["main"] * 2, "acme/large": ["v2"] * 3}


@pytest.mark.parametrize(
    "values",
    [
        EVERYTHING,
        ("--set-string", f"model.revision={COMMIT}"),
        ("--set-json", 'worker.extraEnv=[{"name": "HF_HUB_OFFLINE", "value": "1"}]'),
    ],
)
def test_a_folder_a_commit_or_offline_workers_need_no_hub(values):
    assert "Job" not in render_hook(*values, part="pin")
    assert "REVISION_" not in json.dumps(pods(*values))


def test_the_hook_reaches_the_hub_as_a_gateway_does():
    mirror = {"name": "HF_ENDPOINT", "value": "https://mirror.test"}
    job = render_hook("--set-json", f"gateway.extraEnv=[{json.dumps(mirror)}]", part="pin")["Job"]
    assert mirror in job["spec"]["template"]["spec"]["containers"][0]["env"]


def test_an_offline_install_pins_nothing(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    result = cli.run("pin-revisions", "--config-map=llm/pins", "--pin=KEY=acme/small@main")
    assert result.returncode == 0 and "no branch can move" in result.stdout


@pytest.mark.parametrize(
    ("flag", "message"), [("--pin=acme/small", "--pin: "), ("--pin=K=a@b", "PORT are not set")]
)
def test_the_command_says_what_is_wrong(hub, flag, message):
    result = cli.run("pin-revisions", "--config-map=llm/pins", flag, KUBERNETES_SERVICE_HOST="")
    assert result.returncode == 1 and message in result.stderr


async def test_the_api_server_is_not_called_through_the_hubs_proxy(
    namespace, tmp_path, monkeypatch
):
    (tmp_path / "token").write_text(namespace.token("default"))
    shutil.copy(namespace.cluster.ca_file, tmp_path / "ca.crt")
    monkeypatch.setattr(kubernetes, "ACCOUNT_FOLDER", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(namespace.cluster.port))
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    # A refusal must not pass for a ConfigMap without pins.
    with pytest.raises(kubernetes.ApiError, match="status 403"):
        await kubernetes.ConfigMap(f"{namespace.name}/pins").read()
