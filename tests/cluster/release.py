"""A release of the chart on the node, handled as an operator would."""

import json

import httpx

from prefixgate import AdminClient, Client
from tests.cluster.node import DNS_CACHE_SECONDS, DOMAIN
from tests.deploy.chart import CHART, CPU, Failed, load_yaml
from tests.deploy.cluster import RELEASE, wait_until
from tests.support.system import ADMIN, key_of, parse_metrics, write_tenants

NAME = f"{RELEASE}-prefixgate"
VERSION = load_yaml(CHART / "Chart.yaml")["appVersion"]
WAIT = ("--wait", "--timeout=10m")

# Requests so small that two cores hold every pod, and its successor too.
_SMALL = {"resources": {"requests": {"cpu": "20m"}}}
_VALUES = {
    "model": {"id": "/models/tiny", "name": "tiny", "existingClaim": "models"},
    "dns": {"clusterDomain": DOMAIN, "cacheSeconds": DNS_CACHE_SECONDS},
    "gateway": _SMALL,
    "cacheService": _SMALL,
    "redis": _SMALL,
    "worker": {"resources": {"requests": {"cpu": "20m", "memory": "512Mi"}}},
}


class Release:
    def __init__(self, node, models, folder):
        self.node = node
        self.namespace = node.restricted_namespace()
        self.kubectl = self.namespace.kubectl
        self.tenants_file = folder / "tenants.yaml"
        write_tenants(self.tenants_file, {"a": {}, "b": {}})
        self._folder = folder
        self._flags = []
        self.add_images(VERSION)
        node.add_image("redis", "docker.io/library/redis:8")
        claim = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
        claim["volumeName"] = node.add_volume(models)
        self.namespace.create("persistentvolumeclaims", "models", spec=claim)

    def add_images(self, tag):
        self.node.add_image("slim", f"docker.io/library/prefixgate:{tag}")
        self.node.add_image("worker-cpu", f"docker.io/library/prefixgate-worker-cpu:{tag}")

    def install(self, values=None, *flags, base=CPU):
        """Installs the chart with `values` over those of the file `base`."""
        self._flags = [*base]
        self._add_values(_VALUES)
        return self._helm("install", values, flags)

    def upgrade(self, values=None, *flags):
        """Upgrades with `values` over all that were given before."""
        return self._helm("upgrade", values, flags)

    def pods(self, part=None):
        """Returns the pods of a component, or of all, with those that are terminating."""
        label = "app.kubernetes.io/component"
        pods = self.namespace.list("pods")
        return [each for each in pods if part in (None, each["metadata"]["labels"].get(label))]

    def pod_names(self, part):
        return {each["metadata"]["name"] for each in self.pods(part)}

    def wait_for_rollouts(self):
        """Waits until every workload is rolled out, and its old pods have gone."""
        for workload in self.kubectl("get", "deployments,statefulsets", "-o", "name").split():
            self.kubectl("rollout", "status", workload, "--timeout=10m")
        wait_until(lambda: all("deletionTimestamp" not in p["metadata"] for p in self.pods()), 300)

    def wait_until_serving(self):
        """Waits until every gateway has a worker."""

        def has_worker(pod):
            url = f"http://{pod['status']['podIP']}:8000/health"
            return httpx.get(url, trust_env=False).is_success

        wait_until(lambda: all(map(has_worker, self.pods("gateway"))))

    @property
    def host(self):
        """The address of the gateways' Service."""
        return self.namespace.call("GET", f"services/{NAME}-gateway")["spec"]["clusterIP"]

    def client(self, tenant="a", host=None):
        return Client(f"{host or self.host}:50051", key_of(tenant))

    def admin(self):
        return AdminClient(f"{self.host}:50051", key_of(ADMIN))

    def metric(self, part, name):
        """Returns the sum of a metric's samples, over the pods of a component."""
        total = 0
        for pod in self.pods(part):
            [port] = (p for p in pod["spec"]["containers"][0]["ports"] if p["name"] == "metrics")
            url = f"http://{pod['status']['podIP']}:{port['containerPort']}/metrics"
            samples = parse_metrics(httpx.get(url, trust_env=False).text)
            total += sum(each.value for each in samples if each.name == name)
        return total

    def describe(self):
        """Returns the pods' states, the warnings, and the end of each container's log."""
        parts = [self.kubectl("get", "pods"), self.kubectl("events", "--types=Warning")]
        for pod in self.pod_names(None):
            try:
                parts.append(self.kubectl("logs", pod, "--all-containers", "--prefix", "--tail=30"))
            except Failed as error:
                parts.append(str(error))
        return "\n".join(parts)

    def remove(self):
        self.kubectl("delete", "deployments,statefulsets,jobs", "--all")
        self.kubectl("delete", "pods", "--all", "--force", "--grace-period=0")

    def _add_values(self, values):
        path = self._folder / f"values-{len(self._flags)}.json"
        path.write_text(json.dumps(values))
        self._flags += ["-f", path]

    def _helm(self, command, values, flags):
        self._add_values(values or {})
        tenants = ["--set-file", f"tenants.file={self.tenants_file}"]
        return self.namespace.helm(command, *self._flags, *tenants, *flags, hooks=True)
