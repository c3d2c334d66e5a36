"""The compose files, as Compose itself reads them. No container is started."""

import json
import os
import shutil
from pathlib import Path

import pytest

from prefixgate.internal.config.tenants import TenantsFile, key_digest
from prefixgate_cli.options import variable
from tests.deploy.chart import SETTINGS, Failed, load_yaml, run
from tests.support.needs import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(ROOT / "deploy", tmp_path / "deploy", ignore=lambda *_: [".env", "tenants"])
    return tmp_path / "deploy/compose"


def services(folder, *files):
    flags = [word for name in ("compose.yaml", *files) for word in ("-f", folder / name)]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return json.loads(run("docker-compose", *flags, "config", "--format=json", env=env))["services"]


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


@pytest.mark.parametrize("files", [(), ("compose.gpu.yaml",)], ids=["cpu", "gpu"])
def test_the_services_accept_their_settings_and_find_each_other(folder, files):
    run("sh", folder / "setup.sh")
    config = services(folder, *files)
    settings = {}
    for name, model in SETTINGS.items():
        fields = {variable(field): field for field in model.model_fields}
        env = config[name]["environment"]
        settings[name] = model(**{fields[k]: env[k] for k in env if k.startswith("PREFIXGATE_")})
        assert config[name]["command"] == [name]
        assert f" AS {config[name]['build']['target']}\n" in (ROOT / "Dockerfile").read_text()

    gateway, cache, worker = settings.values()
    assert gateway.worker_addresses == f"worker:{worker.grpc_port}"
    assert gateway.cache_addresses == worker.cache_addresses == f"cache-service:{cache.grpc_port}"
    assert cache.redis_url == f"redis://:{config['redis']['command'][2]}@redis:6379"
    [job] = load_yaml(folder / "prometheus.yaml")["scrape_configs"]
    scraped = {each["names"][0]: each["port"] for each in job["dns_sd_configs"]}
    assert scraped == {name: each.metrics_port for name, each in settings.items()}
    for service in config.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))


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
