"""The compose files, as Compose itself reads them. No container is started."""

import json
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from prefixgate.internal.config.tenants import TenantsFile, key_digest
from prefixgate_cli.common.options import variable
from tests.deploy.chart import SETTINGS, Failed, example, load_yaml, run
from tests.deploy.compose_files import copy_compose_folder
from tests.support.needs import ROOT

pytestmark = pytest.mark.slow

# What a service may take after its drain, to write its last usage and to send its last spans.
USAGE_SECONDS, SPAN_SECONDS = 5, 10


@pytest.fixture
def folder(tmp_path):
    return copy_compose_folder(tmp_path)


def services(folder, *files):
    """Without `files`, Compose chooses them itself."""
    flags = [word for name in files for word in ("-f", name)]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    output = run("docker-compose", *flags, "config", "--format=json", env=env, cwd=folder)
    return json.loads(output)["services"]


def settings_of(service):
    """A mounted file is given by its source, since a service checks that it exists."""
    [model], env = map(SETTINGS.get, service["command"]), service["environment"]
    fields = {variable(field): field for field in model.model_fields}
    mounts = {each["target"]: each["source"] for each in service.get("volumes", [])}
    given = {fields[k]: mounts.get(v, v) for k, v in env.items() if k.startswith("PREFIXGATE_")}
    return model(**given)


def grace_seconds(service):
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", service["stop_grace_period"]).groups(0)
    return int(minutes) * 60 + int(seconds)


def test_setup_is_asked_for_and_keeps_what_it_has_made(folder):
    with pytest.raises(Failed, match=r"run \./setup\.sh first"):
        services(folder)
    run("sh", folder / "setup.sh")
    made = (folder / ".env").read_text()
    run("sh", folder / "setup.sh")

    assert (folder / ".env").read_text() == made
    assert (folder / ".env").stat().st_mode & 0o077 == 0
    values = dict(line.split("=") for line in made.splitlines())
    assert len(set(values.values())) == len(values)
    [key] = TenantsFile(folder / "tenants/tenants.yaml").current.tenants["starter"].keys
    assert key.sha256 == key_digest(values["PREFIXGATE_API_KEY"])


@pytest.mark.parametrize("files", [(), ("compose.yaml", "compose.gpu.yaml")], ids=["cpu", "gpu"])
def test_the_services_accept_their_settings_and_find_each_other(folder, files):
    run("sh", folder / "setup.sh")
    config = services(folder, *files)
    settings = {}
    for name in SETTINGS:
        settings[name] = settings_of(config[name])
        assert config[name]["command"] == [name]
        assert f" AS {config[name]['build']['target']}\n" in (ROOT / "Dockerfile").read_text()

    gateway, cache, worker = settings.values()
    assert not (cache.kv_store or worker.kv_store or worker.kv_host_bytes)
    assert gateway.worker_addresses == f"worker:{worker.grpc_port}"
    assert gateway.cache_addresses == worker.cache_addresses == f"cache-service:{cache.grpc_port}"
    assert cache.redis_url == f"redis://:{config['redis']['command'][2]}@redis:6379"
    [job] = load_yaml(folder / "prometheus.yaml")["scrape_configs"]
    scraped = {each["names"][0]: each["port"] for each in job["dns_sd_configs"]}
    assert scraped == {name: each.metrics_port for name, each in settings.items()}


def test_only_ports_that_ask_for_a_key_or_a_password_are_published(folder):
    run("sh", folder / "setup.sh")
    more = (f"compose.{each}.yaml" for each in ("second-model", "store", "database"))
    config = services(folder, "compose.yaml", *more)
    ports = [(name, port) for name, each in config.items() for port in each.get("ports", [])]
    published = {(name, port["target"]) for name, port in ports}
    assert published == {("gateway", 50051), ("gateway", 8000), ("grafana", 3000)}
    assert {port["host_ip"] for _, port in ports} == {"127.0.0.1"}


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_second_model_has_a_worker_that_is_dialled_and_scraped(folder, device):
    lines = example("A second model")
    if device == "cuda":
        lines = lines.replace(".yaml\n", ".yaml:compose.gpu.yaml:compose.second-model.gpu.yaml\n")
    (folder / ".env").write_text(f"{lines}PREFIXGATE_TEMPLATE_OPTION='a=1\nb=two'\n")
    run("sh", folder / "setup.sh")
    config = services(folder)

    gateway = settings_of(config["gateway"])
    workers = {name: settings_of(config[name]) for name in ("worker", "second-worker")}
    models = gateway.served()
    assert [each.source for each in models] == [each.model for each in workers.values()]
    assert [each.aliases for each in models] == [(), ("granite",)]
    assert [each.template_options for each in models] == [{"a": 1, "b": "two"}] * 2
    assert gateway.worker_addresses == ",".join(f"{n}:{w.grpc_port}" for n, w in workers.items())
    assert {(each.colocated_workers, each.device) for each in workers.values()} == {(2, device)}
    assert config["second-worker"] | {"environment": {}} == config["worker"] | {"environment": {}}

    mounts = {each["target"]: each["source"] for each in config["prometheus"]["volumes"]}
    expected = load_yaml(folder / "prometheus.yaml")
    expected["scrape_configs"][0]["dns_sd_configs"][-1]["names"] = list(workers)
    assert load_yaml(Path(mounts["/etc/prometheus/prometheus.yml"])) == expected


@pytest.mark.parametrize("workers", [["worker"], ["worker", "second-worker"]], ids=["one", "two"])
def test_the_store_is_one_volume_and_workers_stop_first(folder, workers):
    files = "compose.yaml:compose.gpu.yaml:compose.store.yaml"
    if len(workers) == 2:
        files += "".join(f":compose.second-model{each}.yaml" for each in ("", ".gpu", ".store"))
    lines = f"{example('Keeping the cache')}COMPOSE_FILE={files}\nPREFIXGATE_KV_HOST_BYTES=2GiB\n"
    (folder / ".env").write_text(lines)
    run("sh", folder / "setup.sh")
    config = services(folder)

    mounts = {
        name: (each["type"], each["target"], each.get("read_only"))
        for name, service in config.items()
        for each in service.get("volumes", [])
        if each["source"] == "store"
    }
    assert mounts == dict.fromkeys([*workers, "cache-service"], ("volume", "/store", None))
    assert {config[name]["environment"]["PREFIXGATE_KV_STORE"] for name in mounts} == {"/store"}
    cache, gateway = (settings_of(config[name]) for name in ("cache-service", "gateway"))
    assert (cache.kv_store_bytes, cache.tenants) == (100 << 30, gateway.tenants)
    assert {each["target"] for each in config["cache-service"]["volumes"]} > {
        str(cache.tenants.parent)
    }
    assert "redis" in config["cache-service"]["depends_on"]
    for name in workers:
        worker = settings_of(config[name])
        assert worker.kv_host_bytes == 2 << 30 and "cache-service" in config[name]["depends_on"]
        assert grace_seconds(config[name]) > 2 * worker.drain_seconds + SPAN_SECONDS


def test_only_the_database_needs_its_password_and_setup_adds_it(folder):
    run("sh", folder / "setup.sh")
    older = re.sub(r"POSTGRES_PASSWORD=.*\n", "", (folder / ".env").read_text())
    (folder / ".env").write_text(older)
    assert settings_of(services(folder)["gateway"]).database_url is None

    (folder / ".env").write_text(older + example("With a database"))
    with pytest.raises(Failed, match=r"POSTGRES_PASSWORD.*run \./setup\.sh first"):
        services(folder)
    run("sh", folder / "setup.sh")
    assert (folder / ".env").read_text().startswith(older)
    assert "postgres" in services(folder)


def test_the_gateway_alone_has_the_database_and_stops_before_it(folder):
    run("sh", folder / "setup.sh")
    config = services(folder, "compose.yaml", "compose.store.yaml", "compose.database.yaml")
    gateway, settings = config["gateway"], settings_of(config["gateway"])
    url = urlsplit(settings.database_url)
    server, password = config[url.hostname], gateway["environment"]["PGPASSWORD"]

    assert server["environment"] == {
        "POSTGRES_USER": url.username,
        "POSTGRES_DB": url.path.removeprefix("/"),
        "POSTGRES_PASSWORD": password,
    }
    knowing = {name for name, service in config.items() if password in json.dumps(service)}
    assert knowing == {"gateway", "postgres"} and "ports" not in server
    assert [(each["type"], each["source"]) for each in server["volumes"]] == [
        ("volume", "database"),
        ("volume", "database-socket"),
    ]
    assert gateway["depends_on"]["postgres"]["condition"] == "service_healthy"
    assert "pg_isready" in server["healthcheck"]["test"]
    assert grace_seconds(gateway) > settings.drain_seconds + USAGE_SECONDS + SPAN_SECONDS


def test_the_gateways_journal_is_in_a_volume_beside_its_other_mounts(folder):
    run("sh", folder / "setup.sh")
    gateway = services(folder, "compose.yaml", "compose.database.yaml")["gateway"]
    mounts = {each["target"]: each for each in gateway["volumes"]}
    journal = mounts.pop(gateway["environment"]["PREFIXGATE_STATE_DIR"])
    assert (journal["type"], journal["source"], journal["target"]) == (
        "volume",
        "journal",
        "/state",
    )
    assert not journal.get("read_only")
    assert list(mounts.values()) == services(folder)["gateway"]["volumes"]


def test_every_service_gets_just_the_tracing_variables_that_are_set(folder):
    lines = f"{example('With tracing')}OTEL_EXPORTER_OTLP_HEADERS=team=llm\n"
    (folder / ".env").write_text(lines)
    run("sh", folder / "setup.sh")
    config = services(folder, "compose.yaml", "compose.second-model.yaml")
    for name in (*SETTINGS, "second-worker"):
        variables = config[name]["environment"].items()
        given = {f"{k}={v}" for k, v in variables if k.startswith("OTEL_") and v is not None}
        assert given == set(lines.splitlines())
        assert grace_seconds(config[name]) > settings_of(config[name]).drain_seconds + SPAN_SECONDS


def test_the_manuals_override_file_sets_what_it_says(folder):
    (folder / "compose.override.yaml").write_text(example("Other options"))
    (folder / "chat.jinja").write_text("{{ messages }}")
    run("sh", folder / "setup.sh")
    config = services(folder)
    [model] = settings_of(config["gateway"]).served()
    assert model.chat_template == folder / "chat.jinja"
    assert model.template_options == {"enable_thinking": False, "reasoning_effort": "low"}
    assert settings_of(config["worker"]).decoder == "transformers"


def test_prometheus_and_grafana_find_their_files_where_they_are_mounted(folder, tmp_path):
    run("sh", folder / "setup.sh")
    config, root = services(folder), tmp_path / "root"
    for volume in config["prometheus"]["volumes"] + config["grafana"]["volumes"]:
        if volume["type"] == "bind":
            link = root / volume["target"].lstrip("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(volume["source"]).resolve(strict=True))

    output = run("promtool", "check", "config", root / "etc/prometheus/prometheus.yml")
    assert "1 rule files found" in output
    [provider] = load_yaml(root / "etc/grafana/provisioning/dashboards/prefixgate.yaml")[
        "providers"
    ]
    home = config["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert Path(f"{root}{home}") in Path(f"{root}{provider['options']['path']}").glob("*.json")
