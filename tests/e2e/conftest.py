import socket
from functools import partial

import pytest

from prefixgate.internal.config import tenants
from prefixgate.internal.rpc import discovery
from prefixgate_cli.local.processes import ProcessGroup
from prefixgate_worker.engine import native
from prefixgate_worker.index_sync import checks
from prefixgate_worker.model_free import ModelFreeRunner
from prefixgate_worker.runner import StateShape
from tests.support.databases import PostgresServer, Sqlite
from tests.support.load import Gate

# Each snapshot is larger than one object of the store.
_STATE_SHAPES = {
    "recurrent": StateShape(state_pages=20),
    "windows": StateShape(window_pages=2, window_blocks=20),
    "both": StateShape(state_pages=5, window_pages=1, window_blocks=12),
}


@pytest.fixture(autouse=True)
def quick_reloads(monkeypatch):
    """Services in this process notice an edit to the tenants file in 0.2 s in place of 1 s."""
    monkeypatch.setattr(tenants, "POLL_SECONDS", 0.1)


@pytest.fixture
def dns(monkeypatch):
    """Maps names to services. Services in this process also poll and check more often."""
    names = {}

    def resolve(host, port):
        if host == "127.0.0.1":
            return [f"{host}:{port}"]
        if host not in names:
            raise socket.gaierror("no such name")
        return [service.address for service in names[host]]

    monkeypatch.setattr(discovery, "resolve", resolve)
    monkeypatch.setattr(discovery, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(checks, "CHECK_SECONDS", 0.2)
    return names


@pytest.fixture
def gate(start):
    """`gate(worker)` returns a closed Gate, which opens before the system stops."""
    gates = []

    def gate(worker):
        gates.append(Gate(worker))
        return gates[-1]

    yield gate
    for each in gates:
        each.open()


@pytest.fixture(params=_STATE_SHAPES)
def state_shape(request, monkeypatch):
    """Model-free workers in this process keep a state: recurrent, windows, and both in turn."""
    runner = partial(ModelFreeRunner, state_shape=_STATE_SHAPES[request.param])
    monkeypatch.setattr(native, "ModelFreeRunner", runner)


@pytest.fixture(scope="session")
def postgres_server():
    """One for each test process."""
    with ProcessGroup() as group:
        server = PostgresServer(group)
        yield server
        server.close()


@pytest.fixture
def postgresql(postgres_server):
    return postgres_server.new_database()


@pytest.fixture
def sqlite(tmp_path):
    return Sqlite(tmp_path / "prefixgate.db")


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request):
    """A new one of each kind in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def serve(start, database):
    """As `start`, with the database."""
    return lambda **settings: start(database_url=database.url, **settings)
