"""The Compose files on a real container engine, by the steps of docs/compose.md."""

import contextlib
import json
import sys
import time

import pytest

from prefixgate import AdminClient, Client, Error
from prefixgate_cli.local.processes import ProcessGroup
from tests.cluster.engine import Engine
from tests.deploy.chart import run
from tests.deploy.cluster import wait_until
from tests.deploy.compose_files import copy_compose_folder

pytestmark = pytest.mark.timeout(900)

ADDRESS = "127.0.0.1:50051"
FILES = ("compose.yaml", "compose.database.yaml", "compose.store.yaml", "compose.models.json")
SERVICES = ("gateway", "cache-service", "worker", "redis", "postgres", "prometheus")  # no Grafana
IMAGES = {  # The name that Compose asks for, and the image that was built.
    "library/prefixgate-gateway": "slim",
    "library/prefixgate-cache-service": "slim",
    "library/prefixgate-worker": "worker-cpu",
    "library/redis:8": "redis",
    "library/postgres:17": "postgres",
    "prom/prometheus:v3.5.0": "prometheus",
}
PROMPT = "A prefix that outlives its containers. " * 40


@pytest.fixture(scope="module")
def engine(buildah):
    for name, image in IMAGES.items():
        buildah("tag", f"localhost/{image}", f"docker.io/{name}")
    with ProcessGroup() as group:
        yield Engine(group, buildah)


@pytest.fixture
def folder(tmp_path, models):
    """deploy/compose after setup.sh, with a database, a store, and a model that is on disk."""
    folder = copy_compose_folder(tmp_path)
    mount = {"volumes": [f"{models}:/models:ro"]}
    services = {"gateway": mount, "worker": mount}
    (folder / FILES[-1]).write_text(json.dumps({"services": services}))
    (folder / ".env").write_text(f"COMPOSE_FILE={':'.join(FILES)}\nPREFIXGATE_MODEL=/models/real\n")
    run("sh", folder / "setup.sh")
    return folder


@pytest.fixture
def compose(engine, folder):
    def compose(*arguments):
        return engine.compose(folder, *arguments)

    yield compose
    print(compose("logs", "--tail=30"))  # pytest shows it if the test has failed.
    compose("down", "--volumes", "--timeout=0")


def up(compose):
    compose("up", "--detach", "--no-build", "--pull=never", *SERVICES)


def wait_until_serving(client):
    def answers():
        with contextlib.suppress(Error):
            return client.warm("Hello")

    wait_until(answers, 300)


def test_tenants_usage_and_the_cache_outlive_down_and_up(compose, folder):
    tenants = folder / "tenants/tenants.yaml"
    admin_key = run(
        sys.executable, "-m", "prefixgate_cli", "admin-key", "add", "--tenants", tenants
    )
    up(compose)
    starter_key = (folder / ".env").read_text().partition("PREFIXGATE_API_KEY=")[2]
    with Client(ADDRESS, starter_key) as starter:
        wait_until_serving(starter)
    with AdminClient(ADDRESS, admin_key) as admin:
        admin.create_tenant("acme")
        key = admin.create_key("acme").secret
    with Client(ADDRESS, key) as client:
        first = client.generate(PROMPT, max_tokens=8, temperature=0)
    assert first.usage.cached_tokens == 0

    def scraped():
        query = ["promtool", "query", "instant", "http://127.0.0.1:9090", "up == 1"]
        return len(compose("exec", "-T", "prometheus", *query).split("\n")) - 1

    wait_until(lambda: scraped() == 3)

    compose("down")
    assert not compose("ps", "--all", "--quiet").strip()
    up(compose)

    with Client(ADDRESS, starter_key) as starter:
        wait_until_serving(starter)
    with Client(ADDRESS, key) as client:
        again = client.generate(PROMPT, max_tokens=8, temperature=0)
    assert again.usage.cached_tokens >= 256 and again.text == first.text

    def requests():
        with AdminClient(ADDRESS, admin_key) as admin:
            return sum(row.requests for row in admin.usage(tenant="acme"))

    wait_until(lambda: requests() == 2)


def test_services_that_are_still_starting_stop_promptly(compose):
    up(compose)
    compose("restart", "--timeout=0", "gateway", "cache-service", "worker")
    time.sleep(1)  # Python has started, and is importing.
    compose("stop", "gateway", "cache-service", "worker")
    listed = compose("ps", "--all", "--format={{.Service}} {{.ExitCode}}").splitlines()
    statuses = dict(line.split() for line in listed)
    killed = str(128 + 9)  # as Compose does to a service that ignores SIGTERM
    assert killed not in [statuses[each] for each in ("gateway", "cache-service", "worker")]
