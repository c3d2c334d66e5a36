import os

# `make install` leaves modules to be compiled on first use, and tests start Python many times.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Before torch is imported: a thread that spins takes the core from the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Before grpc is imported: tests start processes, which its fork handlers would hold up.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import contextlib
import gc
import importlib
import sys
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate_cache.store import listing
from prefixgate_cli.local import private_redis
from prefixgate_cli.local.processes import ProcessGroup
from prefixgate_gateway.model.tokenizer import Tokenizer
from tests.support.checkpoints import REAL_MODEL, make_checkpoint
from tests.support.models import twin
from tests.support.ports import free_port
from tests.support.redis_servers import Standalone
from tests.support.s3 import Minio, S3Proxy, reaching
from tests.support.stores import Files
from tests.support.system import System
from tests.support.templates import THINKS
from tests.support.vllm.proxy import Proxy
from tests.support.vllm.real import RUNNING, Vllm
from tests.support.vllm.variants import EACH_RELEASE

sys.dont_write_bytecode = False

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# Parallel runs start with these files, so that none of them is left to run alone at the end.
LONGEST = [
    "tests/e2e/vllm/plugin",
    "tests/e2e/vllm/test_engine_contract.py",
    "tests/e2e/fleet/test_faults.py",
    "tests/worker/model/backends/cuda/test_triton.py",
    "tests/deploy/test_image.py",
    "tests/test_packaging.py",
    "tests/e2e/database/test_two_gateways.py",
    "tests/e2e/agents/test_granite.py",
    "tests/e2e/store/test_faults.py",
    "tests/test_families.py",
    "tests/gateway/openai/test_load_generator.py",
    "tests/cli/replay/test_command.py",
    "tests/cache_service/test_contract.py",
    "tests/e2e/answers/test_answers.py",
    "tests/e2e/answers/test_identical.py",
    "tests/e2e/answers/test_schemas.py",
    "tests/deploy/test_chart_pods.py",
    "tests/e2e/tenants/test_deletion.py",
    "tests/e2e/limits/test_keepalive.py",
    "tests/e2e/fleet/test_outages.py",
    "tests/e2e/cache/test_shares.py",
    "tests/worker/engine/test_identical.py",
    "tests/worker/model/backends/cpu/test_kernels.py",
    "tests/worker/model/transformers/test_answers.py",
    "tests/worker/model/native/test_answers.py",
]


def pytest_addoption(parser):
    parser.addoption(
        "--pretend-cuda", action="store_true", help="Run the GPU tests on a pretend card."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file's tests, or a marked group's, go to one process, where they share fixtures."""
    if not hasattr(config, "workerinput"):
        return
    files = {item: item.nodeid.partition("::")[0] for item in items}
    ranks = {file: rank for rank, file in enumerate(LONGEST)}

    def rank_of(item):
        group = item.get_closest_marker("xdist_group")
        return ranks.get(group and group.args[0], ranks.get(files[item], len(ranks)))

    items.sort(key=rank_of)
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(files[item]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections += [(f"Log of vLLM at {each.url}", each.log_tail()) for each in RUNNING]
    return report


def pytest_collection_finish():
    """As a service does at its start. Walking all of torch's objects would stall the event loop."""
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked at exit.


@pytest.fixture(autouse=True)
def card(request):
    """Gives a test that is marked `gpu` a real or a pretend card, or skips it."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    importlib.import_module("prefixgate_worker.model")  # It configures torch, so it comes first.
    import torch

    from tests.support.pretend_cuda import pretend_cuda

    is_pretend = request.config.getoption("--pretend-cuda")
    if not (is_pretend or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")
    with pretend_cuda(card_bytes=4 << 30) if is_pretend else contextlib.nullcontext():
        yield
        gc.collect()
        torch.cuda.empty_cache()  # Other test processes share the card.


@pytest.fixture
def group():
    with ProcessGroup() as group:
        yield group


@pytest.fixture(scope="session")
def redis_url():
    """One server for each test process. Pools have random names, so tests do not meet in it."""
    with ProcessGroup() as group:
        with mock.patch.object(private_redis, "free_port", free_port):
            url = private_redis.start_redis(group)
        yield url


@pytest.fixture
def own_redis(group):
    """A server that the test may break."""
    return Standalone(group, private_redis.find_server())


@pytest.fixture(scope="session")
def minio():
    """One server for each test process."""
    with ProcessGroup() as group:
        yield Minio(group)


@pytest.fixture
def bucket(minio):
    """A new one. The AWS_* variables lead to its server, which the test may freeze or kill."""
    with reaching(minio.port):
        yield minio.bucket()
    minio.mend()


@pytest.fixture
async def s3_proxy(minio, bucket):
    """The AWS_* variables lead to `bucket` through it."""
    async with S3Proxy(minio.port) as proxy:
        with reaching(proxy.port):
            yield proxy


@pytest.fixture
def folder_store(tmp_path):
    return Files(tmp_path / "store")


@pytest.fixture
def s3_store(bucket):
    return Files(*bucket)


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def store(request):
    """Each kind in turn."""
    return request.getfixturevalue(f"{request.param}_store")


@pytest.fixture
def list_every(monkeypatch):
    """`list_every(seconds)` sets the pace at which cache services started here list their store."""

    def list_every(seconds):
        for bound in ("MIN_INTERVAL_SECONDS", "MAX_INTERVAL_SECONDS"):
            monkeypatch.setattr(listing, bound, seconds)

    return list_every


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama whose tokenizer has one token per byte."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory, tiny_model):
    """The tiny model, with a chat template that knows tools and thinking."""
    folder = twin(tiny_model, tmp_path_factory.mktemp("agent") / "model")
    (folder / "chat_template.jinja").write_text(THINKS)
    return folder


@pytest.fixture(scope="session")
def real_model():
    return Checkpoint.find(REAL_MODEL, weights=True).folder


@pytest.fixture(scope="session")
def real_tokenizer(real_model):
    return Tokenizer(Checkpoint(real_model))


@pytest.fixture(scope="session", params=EACH_RELEASE)
def release(request):
    """Each supported release of vLLM in turn. CI runs only the newest."""
    return request.param


@pytest.fixture(scope="session")
async def stock_vllm(tmp_path_factory, tiny_model, release):
    """One server for each test process, with the tiny model and 128 blocks. Do not stop it.

    It binds its events to a path, so that any number of workers can follow them.
    """
    flags = ("--num-gpu-blocks-override", "129", "--max-model-len", "1024")
    events = f"ipc://{tmp_path_factory.mktemp('vllm')}/events"
    vllm = Vllm(tiny_model, *flags, plugin=False, release=release, events=events)
    async with vllm.running():
        yield vllm


@pytest.fixture
async def vllm_proxy(stock_vllm):
    """`await vllm_proxy()` returns a new, running proxy before `stock_vllm`."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda: stack.enter_async_context(Proxy(stock_vllm).running())


@pytest.fixture
async def start_vllm(tiny_model, release):
    """`await start_vllm(*flags, plugin=False)` returns a running `Vllm` of the test's own."""
    async with contextlib.AsyncExitStack() as stack:

        async def start_vllm(*flags, model=tiny_model, **options):
            vllm = Vllm(model, *flags, release=release, **options)
            return await stack.enter_async_context(vllm.running())

        yield start_vllm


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
