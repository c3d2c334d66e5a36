import os
import shutil
from pathlib import Path

import pytest

from prefixgate_cli.local.processes import ProcessGroup
from tests.cluster.node import Node
from tests.cluster.release import Release
from tests.support.images import Buildah

# Only `make test-cluster` sets this. Outside its sandbox, these tests would change the machine.
_IMAGES = os.environ.get("PREFIXGATE_TEST_IMAGES")
collect_ignore_glob = [] if _IMAGES else ["test_*.py"]


@pytest.fixture(scope="session")
def buildah():
    assert _IMAGES and os.getppid() == 1, "run these tests with make test-cluster"
    return Buildah(Path(_IMAGES))


@pytest.fixture(scope="session")
def models(tmp_path_factory, tiny_model, real_model):
    """A folder that containers may read, with the checkpoints `tiny` and `real`."""
    folder = tmp_path_factory.mktemp("models")
    for name, source in {"tiny": tiny_model, "real": real_model}.items():
        shutil.copytree(source, folder / name)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def node(buildah):
    with ProcessGroup() as group:
        yield Node(group, buildah)


@pytest.fixture
def release(node, models, tmp_path):
    """A namespace with the models' claim, where the chart is yet to be installed."""
    release = Release(node, models, tmp_path)
    yield release
    print(release.describe())  # pytest shows it if the test has failed.
    release.remove()
