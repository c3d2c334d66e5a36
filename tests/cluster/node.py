"""A whole Kubernetes cluster on one node. It runs only in the sandbox, whose network it sets up."""

import json
import resource
import secrets
from pathlib import Path

from tests.cluster import images
from tests.deploy.chart import run
from tests.deploy.cluster import Cluster, wait_until
from tests.support.needs import program

ADDRESS = "10.200.0.1"
DOMAIN = "cluster.test"  # Not the default, so that nothing can depend on that.
DNS_CACHE_SECONDS = 30
_PODS, _SERVICES, _API_SERVICE = "10.200.0.0/24", "10.96.0.0/16", "10.96.0.1"
_SOCKET = "/run/containerd/containerd.sock"
_PAUSE = "localhost/pause:1"

_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{_PAUSE}"
restrict_oom_score_adj = true  # Lowering a score takes a capability that root may lack.
disable_apparmor = true  # A profile would be loaded into the machine's kernel.
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "/run/cni-config"
"""
# It has no upstream, as in a cluster without a way out.
_COREDNS = f""".:53 {{
    bind {ADDRESS}
    kubernetes {DOMAIN} {{
        kubeconfig %s
        ttl {DNS_CACHE_SECONDS}
    }}
    cache {DNS_CACHE_SECONDS}
}}
"""
_BRIDGE = {
    "type": "bridge",
    "bridge": "pods",
    "isGateway": True,
    "hairpinMode": True,
    "ipam": {"type": "host-local", "subnet": _PODS, "routes": [{"dst": _SERVICES}]},
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": f"unix://{_SOCKET}",
    "clusterDNS": [ADDRESS],
    "clusterDomain": DOMAIN,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    # The machine is taken as it is.
    "protectKernelDefaults": True,
    "failCgroupV1": False,
    "failSwapOn": False,
    "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
}


class Node(Cluster):
    addresses = (ADDRESS, _API_SERVICE)

    def __init__(self, group, buildah):
        self._buildah = buildah
        self._imported = set()
        _make_network()
        super().__init__(group)
        self._start_containerd()
        self.spawn("kube-scheduler", kubeconfig=self.kubeconfig, leader_elect=False, secure_port=0)
        oom_score = int(Path("/proc/self/oom_score_adj").read_text())
        config = self._write("kubelet.json", json.dumps(_KUBELET | {"oomScoreAdj": oom_score}))
        self.spawn("kubelet", kubeconfig=self.kubeconfig, config=config, node_ip=ADDRESS)
        self.spawn(
            "kube-proxy",
            kubeconfig=self.kubeconfig,
            proxy_mode="nftables",
            cluster_cidr=_PODS,
            oom_score_adj=oom_score,
            conntrack_max_per_core=0,  # 0 leaves each of these as it is.
            conntrack_tcp_timeout_established=0,
            conntrack_tcp_timeout_close_wait=0,
        )
        self.spawn("coredns", conf=self._write("Corefile", _COREDNS % self.kubeconfig))
        wait_until(self._takes_pods)

    def spawn(self, name, **flags):
        """Gives the control plane what pods need from it."""
        if name == "kube-apiserver":
            flags |= {"bind_address": "0.0.0.0", "advertise_address": ADDRESS}
            flags |= {"endpoint_reconciler_type": "lease", "authorization_mode": "RBAC"}
            flags |= {"kubelet_preferred_address_types": "InternalIP"}
        elif name == "kube-controller-manager":
            flags |= {"controllers": "*", "root_ca_file": self.tls.ca}
            flags |= {"flex_volume_plugin_dir": _KUBELET["volumePluginDir"]}
        return super().spawn(name, **flags)

    def add_image(self, image, name):
        """Gives the node one of the images that were built, as if it had pulled `name`."""
        if name not in self._imported:
            importer = [program("ctr"), "--namespace=k8s.io", "images", "import", "-"]
            images.export(self._buildah, image, name, importer)
            self._imported.add(name)

    def add_volume(self, folder=None):
        """Makes a volume for the next claim without a class, and returns its name."""
        name = f"volume-{secrets.token_hex(4)}"
        if not folder:
            (folder := self.group.folder / name).mkdir()
        anywhere = {"key": "kubernetes.io/hostname", "operator": "Exists"}
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce", "ReadOnlyMany"],
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [anywhere]}]}},
        }
        self.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})
        return name

    def _start_containerd(self):
        Path("/run/cni-config").mkdir()
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [_BRIDGE]}
        Path("/run/cni-config/pods.conflist").write_text(json.dumps(network))
        self.spawn("containerd", config=self._write("containerd.toml", _CONTAINERD))
        wait_until(Path(_SOCKET).exists)
        self.add_image("pause", _PAUSE)

    def _takes_pods(self):
        for child in self.group.children.values():
            assert child.is_alive, f"{child.name}: {child.exit_reason()}"
        nodes = self.call("GET", "/api/v1/nodes")["items"]
        return any(not each["spec"].get("taints") for each in nodes)

    def _write(self, name, text):
        (self.group.folder / name).write_text(text)
        return self.group.folder / name


def _make_network():
    """Makes one bridge for the pods and the node, whose only other route is to Services."""
    # With a fixed hardware address, or the bridge would take a new one as pods come and go.
    run("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run("ip", "address", "add", f"{ADDRESS}/24", "dev", "pods")
    run("ip", "route", "add", _SERVICES, "dev", "pods")
    for setting in ("ipv4/ip_forward", "bridge/bridge-nf-call-iptables"):
        Path("/proc/sys/net", setting).write_text("1")
