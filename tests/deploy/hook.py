"""Runs the chart's hooks as rendered: their commands, variables and files."""

import concurrent.futures
import contextlib
import http.server
import shutil
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path
from unittest import mock

from prefixgate.internal.runtime import kubernetes
from tests.deploy.chart import HOOKS, Failed, decoded, part_of, render_hook
from tests.deploy.cluster import wait_until
from tests.deploy.node import Inputs
from tests.support import cli
from tests.support.certificates import make_certificates


def check(*values, secrets=None):
    """Raises Failed if Helm refuses the values, or a container of the hook does.

    `secrets` are those that the operator has made, as {name: {key: text}}.
    """
    hook = render_hook(*values)
    spec, secrets, config_maps = hook["Job"]["spec"]["template"]["spec"], dict(secrets or {}), {}
    if secret := hook.get("Secret"):
        secrets[secret["metadata"]["name"]] = decoded(secret)
    if config_map := hook.get("ConfigMap"):
        config_maps[config_map["metadata"]["name"]] = config_map["data"]
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), secrets, config_maps)
        for container in spec["containers"]:
            if (result := _run_container(container, spec, inputs)).returncode:
                raise Failed(f"{container['name']}: {result.stdout}{result.stderr}")


def helm_with_hook(namespace, command, *arguments, rewrite=str):
    """Runs Helm, and stands in for the node on which its hooks' pods run.

    `rewrite` adapts each of their variables.
    """

    def new_pod():
        pods = [pod for pod in namespace.list("pods") if part_of(pod) in HOOKS]
        return next((pod for pod in pods if pod["status"]["phase"] == "Pending"), None)

    logs, names = {}, []
    with (
        tempfile.TemporaryDirectory() as folder,
        _node_serving(logs, namespace, Path(folder)),
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        helm = pool.submit(namespace.helm, command, *arguments, "--timeout=90s", hooks=True)
        while (pod := wait_until(lambda: helm.done() or new_pod())) is not True:
            names.append(pod["metadata"]["name"])
            _run_pod(pod, logs, namespace, Path(folder, names[-1]), rewrite)
        assert names, f"no hook ran: {helm.exception()}"
        for name in names:  # As the garbage collector would, when the Job is next replaced.
            namespace.call("DELETE", f"pods/{name}")
        return helm.result()


def _run_container(container, spec, inputs, rewrite=str, **more):
    argv, env = inputs.prepare(container["name"], spec, container, rewrite)
    if argv[0] == "sh":
        return subprocess.run(argv, capture_output=True, text=True)
    assert argv[0] == "prefixgate"
    return cli.run(*argv[1:], **env | more)


def _run_pod(pod, logs, namespace, folder, rewrite):
    name, spec, cluster = pod["metadata"]["name"], pod["spec"], namespace.cluster
    binding = {"metadata": {"name": name}, "target": {"name": namespace.name}}
    namespace.call("POST", f"pods/{name}/binding", binding)
    inputs, phase = Inputs(folder, namespace.secrets(), namespace.config_maps()), "Succeeded"
    (account := folder / "account").mkdir(parents=True)
    if any("projected" in each for each in spec.get("volumes", [])):
        (account / "token").write_text(namespace.token(spec["serviceAccountName"]))
        shutil.copy(cluster.ca_file, account / "ca.crt")
    api = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    for container in spec["containers"]:
        with mock.patch.object(kubernetes, "ACCOUNT_FOLDER", account):
            result = _run_container(container, spec, inputs, rewrite, **api)
        logs[container["name"]] = result.stdout + result.stderr
        if result.returncode:
            phase = "Failed"
    namespace.call("PATCH", f"pods/{name}/status", {"status": {"phase": phase}})


@contextlib.contextmanager
def _node_serving(logs, namespace, folder):
    """Registers a node, from which the API server fetches each container's entry in `logs`."""

    class Logs(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(logs[self.path.partition("?")[0].rpartition("/")[2]].encode())

    tls, context = make_certificates(folder / "node"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.cert, tls.key)
    with http.server.HTTPServer(("127.0.0.1", 0), Logs) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
        }
        node = {"metadata": {"name": namespace.name}, "status": status}
        namespace.cluster.call("POST", "/api/v1/nodes", node)
        try:
            yield
        finally:
            namespace.cluster.call("DELETE", f"/api/v1/nodes/{namespace.name}")
            server.shutdown()
