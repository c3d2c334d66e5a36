"""A real Kubernetes control plane without nodes. Pods are admitted, and stay Pending."""

import contextlib
import json
import os
import secrets
import ssl
import time
from pathlib import Path

import httpx

from tests.deploy.chart import CHART, Failed, decoded, run
from tests.support.certificates import make_certificates
from tests.support.needs import program
from tests.support.ports import free_port

RELEASE = "pg"
# Where the API server has each kind that is not in its core group.
_GROUPS = {
    "deployments": "apps/v1",
    "statefulsets": "apps/v1",
    "jobs": "batch/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "poddisruptionbudgets": "policy/v1",
    "horizontalpodautoscalers": "autoscaling/v2",
    "servicemonitors": "monitoring.coreos.com/v1",
    "prometheusrules": "monitoring.coreos.com/v1",
}


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return value


class Cluster:
    addresses = ()  # at which the API server is reached, besides 127.0.0.1

    def __init__(self, group):
        self.group = group
        folder, token = group.folder, secrets.token_hex(16)
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port = free_port()
        self.tls = tls = make_certificates(folder, addresses=self.addresses)
        self.port, self.ca_file = port, tls.ca
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.kubeconfig = kubeconfig = folder / "kubeconfig"
        kubeconfig.write_text(_kubeconfig(port, tls.ca, token))
        kubeconfig.chmod(0o600)
        self.env = os.environ | {"KUBECONFIG": str(kubeconfig), "KUBECACHEDIR": str(folder / "c")}
        self.env["GOGC"] = "400"  # These programs are short-lived, so trade memory for time.
        self._http = httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=tls.ca),
            trust_env=False,
            timeout=30,
        )
        self.spawn(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            unsafe_no_fsync="true",
        )
        self._server = self.spawn(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            tls_cert_file=tls.cert,
            tls_private_key_file=tls.key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="tests",
            service_account_key_file=tls.cert,
            service_account_signing_key_file=tls.key,
            service_cluster_ip_range="10.96.0.0/16",
        )
        wait_until(self._is_ready)
        # Pod Security judges pods and not Deployments, so something must make the pods.
        self.spawn(
            "kube-controller-manager",
            kubeconfig=kubeconfig,
            controllers="deployment,replicaset,statefulset,job,serviceaccount",
            leader_elect="false",
            secure_port=0,
        )
        nvidia = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        self.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", nvidia)
        for kind in ("ServiceMonitor", "PrometheusRule"):
            _define_monitoring_kind(self, kind)

    def spawn(self, name, **flags):
        argv = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        return self.group.spawn(name, [program(name), *argv], self.env)

    def restricted_namespace(self):
        namespace = Namespace(self, f"test-{secrets.token_hex(4)}")
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": namespace.name, "labels": labels}
        self.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        wait_until(lambda: namespace.list("serviceaccounts"))
        return namespace

    def call(self, method, path, body=None):
        """Returns the API server's answer, or raises Failed with it. Much quicker than kubectl."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        reply = self._http.request(method, path, json=body, headers={"Content-Type": kind})
        if reply.is_error:
            raise Failed(reply.text)
        return reply.json()

    def _is_ready(self):
        assert self._server.is_alive, self._server.exit_reason()
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/readyz").is_success


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        self.env = cluster.env

    def kubectl(self, *arguments):
        return run("kubectl", "-n", self.name, *arguments, env=self.env)

    def helm(self, command, *arguments, hooks=False):
        """The hook ends only if a node runs its pod, as `tests.deploy.hook.helm_with_hook` does."""
        if command in ("install", "upgrade"):
            arguments = (CHART, *arguments)
        if command in ("install", "upgrade", "rollback") and not hooks:
            arguments = (*arguments, "--no-hooks")
        return run("helm", command, RELEASE, *arguments, "-n", self.name, env=self.env)

    def call(self, method, path, body=None):
        """`path` starts with a kind, as in pods/NAME/status."""
        group = _GROUPS.get(path.partition("/")[0])
        prefix = f"/apis/{group}" if group else "/api/v1"
        return self.cluster.call(method, f"{prefix}/namespaces/{self.name}/{path}", body)

    def list(self, kinds):
        pages = [self.call("GET", kind) for kind in kinds.split(",")]
        return [
            each | {"kind": page["kind"].removesuffix("List")}
            for page in pages
            for each in page["items"]
        ]

    def create(self, kind, name, **fields):
        self.call("POST", kind, {"metadata": {"name": name}, **fields})

    def secrets(self):
        """{name: {key: text}}, without Helm's own records."""
        opaque = [each for each in self.list("secrets") if each["type"] == "Opaque"]
        return {each["metadata"]["name"]: decoded(each) for each in opaque}

    def config_maps(self):
        return {each["metadata"]["name"]: each.get("data", {}) for each in self.list("configmaps")}

    def token(self, account):
        return self.call("POST", f"serviceaccounts/{account}/token", {"spec": {}})["status"][
            "token"
        ]

    def run_script(self, script, folder):
        """Runs commands of the manual, which are written for the namespace llm."""
        path = f"{Path(program('kubectl')).parent}{os.pathsep}{os.environ['PATH']}"
        script = script.replace("-n llm", f"-n {self.name}")
        return run("bash", "-euc", script, env=self.env | {"PATH": path}, cwd=folder)


def _kubeconfig(port, ca_file, token):
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(ca_file)}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "c", "cluster": server}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "tests",
        }
    )


def _define_monitoring_kind(cluster, kind):
    """Stands in for the Prometheus Operator's definition, and accepts any fields."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    path, name = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"{plural}.{group}"
    cluster.call("POST", path, {"metadata": {"name": name}, "spec": spec})

    def is_established():
        conditions = cluster.call("GET", f"{path}/{name}")["status"]["conditions"] or []
        return any((each["type"], each["status"]) == ("Established", "True") for each in conditions)

    wait_until(is_established)
