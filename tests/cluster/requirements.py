"""What the tests on real containers need from the machine."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tests.cluster import sandbox
from tests.support.needs import ROOT
from tests.support.vllm.releases import HOME, INSTALLED

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(ROOT / ".tools/conda/bin")])
_FREE_GIB = 20

# Each package, and a program of it.
_DEBIAN = {
    "aardvark-dns": "/usr/lib/podman/aardvark-dns",
    "buildah": "buildah",
    "catatonit": "catatonit",
    "containerd": "containerd",
    "containernetworking-plugins": "/usr/lib/cni/bridge",
    "iproute2": "ip",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "netavark": "/usr/lib/podman/netavark",
    "nftables": "nft",
    "podman": "podman",
    "runc": "runc",
}
_CONDA = {
    "coredns": "coredns",
    "docker-compose": "docker-compose",
    "etcd": "etcd",
    "kubernetes-client": "kubectl",
    "kubernetes-helm": "helm",
    "kubernetes-node": "kubelet",
    "kubernetes-server": "kube-apiserver",
    "minio-server": "minio",
}


def unmet():
    """Yields each reason why the tests cannot run here, with its remedy."""
    if sys.platform != "linux" or os.geteuid() != 0:
        yield "a kubelet needs Linux and root"
        return
    if not sandbox.can_make_namespaces():
        yield "root may not make namespaces here; in a container, use --privileged"
    if not os.access("/sys/fs/cgroup", os.W_OK):
        yield "/sys/fs/cgroup is read-only; in a container, use --privileged"
    if packages := _missing(_DEBIAN):
        yield f"programs are missing: apt-get install --no-install-recommends {packages}"
    if packages := _missing(_CONDA):
        verb = "install" if (ROOT / ".tools/conda").exists() else "create"
        yield f"programs are missing: micromamba {verb} -p ./.tools/conda -c conda-forge {packages}"
    if not (INSTALLED.exists() and (HOME / "env/lib/python3.11").exists()):
        yield "vLLM's image needs its packages for Python 3.11: make install-vllm PYTHON=python3.11"
    scratch = Path(tempfile.gettempdir())
    if scratch.is_relative_to("/var") or scratch.is_relative_to("/run"):
        yield f"the sandbox hides {scratch}: set TMPDIR to a folder outside /var and /run"
    elif shutil.disk_usage(scratch).free < _FREE_GIB << 30:
        yield f"the images need {_FREE_GIB} GiB in {scratch}: set TMPDIR to a larger folder"


def _missing(packages):
    return " ".join(name for name, each in packages.items() if not shutil.which(each, path=PATH))
