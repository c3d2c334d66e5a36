import pytest

from prefixgate_cache.index import Index
from prefixgate_cache.store import housekeeper, listing
from prefixgate_cli.local.private_redis import find_server
from prefixgate_cli.local.processes import ProcessGroup
from tests.cache_service.stores import Deployment
from tests.support.certificates import make_certificates
from tests.support.needs import program
from tests.support.redis_servers import Cluster, Sentinels, Standalone
from tests.support.trees import Clock

BACKENDS = [
    pytest.param((None, Standalone, False), id="quick"),
    *(
        pytest.param(
            (name, topology, tls),
            id=f"{name}-{topology.__name__.lower()}{'-tls' * tls}",
            marks=pytest.mark.slow,
        )
        for name in ("redis", "valkey")
        for topology in (Standalone, Sentinels, Cluster)
        for tls in (False, True)
    ),
]


@pytest.fixture(scope="module", params=BACKENDS)
def servers(request):
    name, topology, tls = request.param
    server = program(f"{name}-server") if name else find_server()
    with ProcessGroup() as group:
        yield topology(group, server, make_certificates(group.folder) if tls else None)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def index(servers, open_index, clock):
    return open_index(servers.url, clock=clock)


@pytest.fixture
async def open_index():
    opened = []

    def open_index(url, **options):
        opened.append(Index(url, **options))
        return opened[-1]

    yield open_index
    for index in opened:
        await index.close()


@pytest.fixture
async def deployment(tmp_path, redis_url, monkeypatch):
    monkeypatch.setattr(housekeeper, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(listing, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(listing, "MIN_INTERVAL_SECONDS", 3600)  # A test sees what sets one off.
    deployment = Deployment(tmp_path, redis_url)
    yield deployment
    await deployment.stop()
