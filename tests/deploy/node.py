"""Stands in for a kubelet: runs a namespace's Deployments as local processes.

Commands, environment, files and probes are the manifests' own. Each pod gets a loopback address
and a folder for each volume, and only addresses and paths are rewritten to match.
"""

import itertools
import os
import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx

from tests.deploy.chart import expand, part_of, selects
from tests.deploy.cluster import wait_until
from tests.support.needs import program

# What an image would bring: its programs, and its way to the model hub.
_IMAGE_ENV = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    **{
        name: value
        for name, value in os.environ.items()
        if re.match(
            r"PYTHONPATH$|SSL_CERT_|HF_HUB_|HF_ENDPOINT|(HTTPS|NO)_PROXY", name, re.IGNORECASE
        )
    },
}


class Inputs:
    """Gives containers their variables, and their volumes as folders under `folder`."""

    def __init__(self, folder, secrets, config_maps, claims=None):
        self._folder = folder
        self._secrets = secrets
        self._config_maps = config_maps
        self._claims = claims
        self._secret_volumes = []
        self._versions = itertools.count()

    def prepare(self, name, spec, container, rewrite=str):
        """Returns a container's command line and variables. `rewrite` adapts each variable."""
        volumes = {each["name"]: each for each in spec.get("volumes", [])}
        paths = {}
        for mount in container.get("volumeMounts", []):
            assert "subPath" not in mount, "a kubelet would never update it"
            paths[mount["mountPath"]] = self._mount(name, volumes[mount["name"]])

        env = {}
        for each in container.get("envFrom", []):
            source = each["configMapRef"]
            if source["name"] in self._config_maps or not source.get("optional"):
                env |= self._config_maps[source["name"]]
        for each in container.get("env", []):
            if source := each.get("valueFrom", {}).get("secretKeyRef"):
                value = self._secrets[source["name"]][source["key"]]
            elif source := each.get("valueFrom", {}).get("configMapKeyRef"):
                value = self._config_maps.get(source["name"], {}).get(source["key"])
                if value is None and source.get("optional"):
                    continue
            else:
                value = expand(each.get("value", ""), env)
            env[each["name"]] = rewrite(_with_local_paths(value, paths))
        words = container["command"] + container.get("args", [])
        return [expand(word, env) for word in words], env

    def update_secrets(self, secrets):
        self._secrets = secrets
        for folder, source in self._secret_volumes:
            self._project(folder, source)

    def _mount(self, name, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._claims[claim["claimName"]]
        folder = self._folder / name / volume["name"]
        folder.mkdir(parents=True)
        if source := volume.get("secret"):
            self._secret_volumes.append((folder, source))
            self._project(folder, source)
        if source := volume.get("configMap"):
            for key, text in self._config_maps[source["name"]].items():
                (folder / key).write_text(text)
        return folder

    def _project(self, folder, source):
        """As the kubelet does: files are links through ..data, which is swapped in one step."""
        data = self._secrets[source["secretName"]]
        version = folder / f"..{next(self._versions)}"
        version.mkdir()
        for item in source.get("items") or [{"key": key, "path": key} for key in data]:
            (version / item["path"]).write_text(data[item["key"]])
            if not (link := folder / item["path"]).is_symlink():
                link.symlink_to(f"..data/{item['path']}")
        (folder / "..new").symlink_to(version.name)
        (folder / "..new").replace(folder / "..data")


def _with_local_paths(value, paths):
    def local_path(match):
        for mount, folder in paths.items():
            if Path(match[0]).is_relative_to(mount):
                return str(folder / Path(match[0]).relative_to(mount))
        raise AssertionError(f"{match[0]} is in no volume")

    return re.sub(r"(?:^|(?<==))/[\w./-]+", local_path, value, flags=re.MULTILINE)


class Pod:
    def __init__(self, template, ip):
        self.template = template
        self.ip = ip
        [self.container] = template["spec"]["containers"]
        self.process = None

    def port(self, name):
        return next(p["containerPort"] for p in self.container["ports"] if p["name"] == name)

    def passes(self, kind):
        assert self.process.is_alive, self.process.exit_reason()
        probe = self.container[f"{kind}Probe"]
        try:
            if tcp := probe.get("tcpSocket"):
                socket.create_connection((self.ip, self.port(tcp["port"]))).close()
                return True
            if command := probe.get("exec", {}).get("command"):
                assert command[0] == "redis-cli"
                argv = [program("redis-cli"), "-h", self.ip, *command[1:]]
                done = subprocess.run(argv, capture_output=True, timeout=probe["timeoutSeconds"])
                return not done.returncode
            get = probe["httpGet"]
            url = f"{get['scheme'].lower()}://{self.ip}:{self.port(get['port'])}{get['path']}"
            return httpx.get(url, verify=False, trust_env=False).is_success
        except (OSError, httpx.TransportError, subprocess.TimeoutExpired):
            return False


class Node:
    def __init__(self, group, namespace, claims):
        """`claims` maps the names of volume claims to folders."""
        self.folder = group.folder
        self._group = group
        self._namespace = namespace
        self._inputs = Inputs(group.folder, namespace.secrets(), namespace.config_maps(), claims)
        self.services = {each["metadata"]["name"]: each for each in namespace.list("services")}
        subnet = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        addresses = (f"{subnet}.{n}" for n in itertools.count(2))
        self.pods = [
            Pod(deployment["spec"]["template"], next(addresses))
            for deployment in namespace.list("deployments")
            for _ in range(deployment["spec"]["replicas"])
        ]

    def start(self):
        """Returns when every pod has passed all its probes."""
        for pod in self.pods:
            self._start(pod)
        for pod in self.pods:
            for kind in ("startup", "readiness", "liveness"):
                if f"{kind}Probe" in pod.container:
                    wait_until(lambda pod=pod, kind=kind: pod.passes(kind), 200)

    def of(self, part):
        return [pod for pod in self.pods if part_of(pod.template) == part]

    def endpoints(self, name, port):
        """The pod addresses behind one port of a Service."""
        spec = self.services[name]["spec"]
        [target] = [each["targetPort"] for each in spec["ports"] if each["port"] == int(port)]
        pods = [pod for pod in self.pods if selects(spec["selector"], pod.template)]
        found = [f"{pod.ip}:{pod.port(target)}" for pod in pods]
        return found if spec["clusterIP"] == "None" else found[:1]

    def update_secret_volumes(self):
        self._inputs.update_secrets(self._namespace.secrets())

    def _start(self, pod):
        def rewrite(value):
            return self.with_local_addresses(value, pod.ip)

        argv, env = self._inputs.prepare(pod.ip, pod.template["spec"], pod.container, rewrite)
        if argv[0] == "redis-server":
            argv += ["--bind", pod.ip]
        pod.process = self._group.spawn(pod.ip, argv, _IMAGE_ENV | env)

    def with_local_addresses(self, value, own_ip="127.0.0.1"):
        if value == "0.0.0.0":
            return own_ip

        def addresses(match):
            """A Service without pods has none, and so leaves its list."""
            found = self.endpoints(match[2], match[3])
            return match[1] + ",".join(found) if found else ""

        domain = re.escape(f".{self._namespace.name}.svc.cluster.local.")
        return re.sub(rf"(,?)({'|'.join(self.services)}){domain}:(\d+)", addresses, value)
