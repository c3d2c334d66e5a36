import os

# Before grpc is imported: tests start processes, which its fork handlers would hold up.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from prefixgate.internal.checkpoint import Checkpoint
from prefixgate_cli.private_redis import start_redis
from prefixgate_cli.processes import ProcessGroup
from prefixgate_gateway.tokenizer import Tokenizer
from tests.support.checkpoints import REAL_MODEL, make_checkpoint
from tests.support.system import System

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def redis_url():
    """One server for the whole run. Pools have random names, so tests do not meet in it."""
    with ProcessGroup() as group:
        yield start_redis(group)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama whose tokenizer has one token per byte."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_model():
    return Checkpoint.find(REAL_MODEL, weights=True).folder


@pytest.fixture(scope="session")
def real_tokenizer(real_model):
    return Tokenizer(Checkpoint(real_model))


@pytest.fixture
async def start(tmp_path_factory, redis_url, tiny_model):
    """`await start(...)` returns a running System, which is stopped after the test."""
    systems = []

    async def start(*, workers=1, gateways=1, cache_services=1, **settings):
        defaults = {"model": tiny_model, "redis_url": redis_url}
        system = System(tmp_path_factory.mktemp("system"), **defaults | settings)
        systems.append(system)
        await system.start(workers, gateways, cache_services)
        return system

    yield start
    for system in systems:
        await system.stop()


@pytest.fixture
def socket_folder():
    """tmp_path may be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
