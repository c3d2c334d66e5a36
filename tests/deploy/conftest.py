import pytest

from prefixgate_cli.processes import ProcessGroup
from tests.deploy.cluster import Cluster


@pytest.fixture
def group():
    with ProcessGroup() as group:
        yield group


@pytest.fixture(scope="module")
def cluster():
    with ProcessGroup() as group:
        yield Cluster(group)


@pytest.fixture
def namespace(cluster):
    return cluster.restricted_namespace()
