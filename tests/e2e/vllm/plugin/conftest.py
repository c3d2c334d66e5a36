import pytest

from prefixgate_gateway.fleet import attempt
from prefixgate_worker.vllm.mirror import Mirror
from prefixgate_worker.vllm.session.relay import Relay
from tests.e2e.vllm.plugin.helpers import FLAGS, GROUP, SECONDS, SERVERS, TENANTS, Served
from tests.support.system import eventually
from tests.support.vllm.real import Vllm


def pytest_collection_modifyitems(items):
    """Of the tests that `on` repeats, an older release runs those that CI runs on the newest."""

    def is_long_twice(item):
        group = item.get_closest_marker("xdist_group")
        return group and group.args == (GROUP,) and len([*item.iter_markers("long")]) > 1

    items[:] = [item for item in items if not is_long_twice(item)]


@pytest.fixture(scope="session")
async def vllm(request, release, tmp_path_factory):
    """The server that `on` has chosen. Tests share it, and each new worker finds it erased."""
    make, flags, block_size = SERVERS[request.param]
    server = Vllm(make(tmp_path_factory.mktemp("model")), *FLAGS, *flags, release=release)
    server.name, server.block_size = request.param, block_size
    async with server.running():
        yield server


@pytest.fixture
def short_window(monkeypatch):
    """An answer pauses when it is 16 tokens ahead of its reader."""
    monkeypatch.setattr(attempt, "MAX_WINDOW_TOKENS", 16)


@pytest.fixture
async def serve(vllm, start, monkeypatch):
    """`await serve(**settings)` returns a `Served`. The test must leave its index clean."""
    take, lease, started = Relay.take, Mirror.lease, []

    def recording(relay, batch):
        for served in started:
            for reports in batch.reports:
                served.record(reports, relay._flights)
        take(relay, batch)

    def noting(mirror, request):
        for served in started:
            served.promised = request.spec.plan.num_blocks * request.block_size
        lease(mirror, request)

    monkeypatch.setattr(Relay, "take", recording)
    monkeypatch.setattr(Mirror, "lease", noting)

    async def serve(**settings):
        own = {"model": vllm.model, "block_size": vllm.block_size, "tenants": TENANTS}
        started.append(served := Served(await start(**vllm.settings | own | settings), vllm))
        if "public_prefixes" not in settings:
            await eventually(served.is_empty)
        return served

    yield serve
    for served in started:
        await served.system.settled(SECONDS)
