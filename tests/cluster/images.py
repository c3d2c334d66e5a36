"""The images that the cluster and Compose run: the Dockerfile's, and stand-ins for the others."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.images import Buildah
from tests.support.needs import ROOT
from tests.support.vllm.releases import HOME, NEWEST

TARGETS = ("slim", "worker-cpu", "worker-vllm")
STAND_INS = ("pause", "redis", "postgres", "prometheus", "vllm")


def build_all(buildah):
    """Builds each image under its target's name. Layers that buildah already has are reused."""
    # pip finds the same local wheels in a build as on this machine, such as a CPU build of torch.
    wheels = [each for each in os.environ.get("PIP_FIND_LINKS", "").split() if Path(each).is_dir()]
    if "localhost/base" not in buildah("images", "--format={{.Name}}").split():
        print("Building the image base", flush=True)
        buildah.make_base(PIP_FIND_LINKS=" ".join(wheels))

    options = [*(f"--volume={each}:{each}:ro" for each in wheels), "--build-arg=BASE=base"]
    options += [f"--build-arg=TORCH_INDEX={os.environ.get('TORCH_INDEX', '')}", ROOT]
    for target in TARGETS:
        _build(buildah, target, *options)

    mounts = {HOME: "/vllm", ROOT / "tests/support/vllm/cpu": "/platform"}
    options = [f"--volume={source}:{place}:ro" for source, place in mounts.items()]
    options += [f"--build-arg=RELEASE={NEWEST}", Path(__file__).with_name("stand_ins")]
    for target in STAND_INS:
        _build(buildah, target, *options)


def export(buildah, image, name, importer):
    """Pipes an image, under a new name, into the command `importer`."""
    push = [
        *buildah.argv,
        "push",
        "--quiet",
        f"localhost/{image}",
        f"docker-archive:/dev/stdout:{name}",
    ]
    with subprocess.Popen(push, stdout=subprocess.PIPE) as archive:
        subprocess.run(importer, stdin=archive.stdout, stdout=subprocess.DEVNULL, check=True)
    assert archive.returncode == 0


def _build(buildah, target, *options):
    print(f"Building the image {target}", flush=True)
    buildah(
        "build",
        "--pull-never",
        "--layers",
        "--format=docker",
        "--target",
        target,
        "--tag",
        target,
        *options,
    )


if __name__ == "__main__":
    build_all(Buildah(Path(sys.argv[1])))
