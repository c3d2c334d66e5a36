"""The chart's files, and Helm without a cluster."""

import base64
import functools
import json
import os
import re
import subprocess
from pathlib import Path, PurePath

import yaml

from prefixgate.internal.settings.cache_service import CacheSettings
from prefixgate.internal.settings.gateway import GatewaySettings
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate_cli.common.options import variable
from tests.support.needs import ROOT, program

CHART = ROOT / "deploy/helm/prefixgate"
RULES = CHART / "rules/prefixgate.yaml"
DASHBOARDS = {path.name: json.loads(path.read_text()) for path in CHART.glob("dashboards/*.json")}
SETTINGS = {"gateway": GatewaySettings, "cache-service": CacheSettings, "worker": WorkerSettings}
CPU = ("-f", CHART / "values-cpu.yaml")
VLLM = ("-f", CHART / "values-vllm.yaml")
EVERYTHING = ("-f", ROOT / "tests/deploy/values-everything.yaml")
MODELS = ("-f", ROOT / "tests/deploy/values-models.yaml")
TIERS = ("-f", ROOT / "tests/deploy/values-tiers.yaml")
HOOKS = ("check", "pin", "test")
COMMIT = "0123456789" * 4


class Failed(Exception):
    pass


def run(name, *arguments, **options):
    """Returns a program's output, or raises Failed with it."""
    argv = [program(name), *map(str, arguments)]
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    if result.returncode:
        raise Failed(result.stdout + result.stderr)
    return result.stdout


def example(heading):
    """The first block of code under a heading of the manual."""
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("kubernetes", "compose"))
    return re.search(rf"## {heading}\n.*?```\w+\n(.*?)```", page, re.DOTALL)[1]


def load_yaml(source):
    """Takes text or a file."""
    return yaml.load(source.read_text() if isinstance(source, Path) else source, yaml.CSafeLoader)


def render(*arguments, release="pg"):
    """Returns the release's objects, without its hooks."""
    return [each for each in _template(arguments, release) if part_of(each) not in HOOKS]


def render_hook(*arguments, part="check"):
    """Returns a hook's objects, under their kind."""
    return {each["kind"]: each for each in _template(arguments, "pg") if part_of(each) == part}


def _template(arguments, release):
    files = tuple(each.read_bytes() for each in arguments if isinstance(each, Path))
    text = _template_text(arguments, release, files)
    return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]


@functools.cache
def _template_text(arguments, release, _files):
    """Tests share a render if its arguments, and the files among them, are the same."""
    # Helm ends sooner than its garbage matters.
    env = os.environ | {"KUBECONFIG": os.devnull, "GOGC": "off"}
    return run("helm", "template", release, CHART, "--namespace", "llm", *arguments, env=env)


def decoded(secret):
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


def by_part(objects, kind):
    """The objects of one kind, under their component: gateway, worker and so on."""
    return {part_of(each): each for each in objects if each["kind"] == kind}


def workloads(objects):
    return by_part(objects, "Deployment") | by_part(objects, "StatefulSet")


def pods(*values):
    return {part: each["spec"]["template"] for part, each in workloads(render(*values)).items()}


def env(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def url_source(pod):
    variables = {each["name"]: each for each in pod["spec"]["containers"][0]["env"]}
    return variables["PREFIXGATE_DATABASE_URL"]["valueFrom"]["secretKeyRef"]


def journal_volume(pod):
    """The volume that holds a pod's state folder, which must be mounted for writing."""
    folder = PurePath(env(pod)["PREFIXGATE_STATE_DIR"])
    mounts = pod["spec"]["containers"][0]["volumeMounts"]
    [mount] = [each for each in mounts if folder.is_relative_to(each["mountPath"])]
    assert not mount.get("readOnly")
    [volume] = [each for each in pod["spec"]["volumes"] if each["name"] == mount["name"]]
    return {key: value for key, value in volume.items() if key != "name"}


def settings_of(pod):
    fields = SETTINGS[pod["spec"]["containers"][0]["name"]].model_fields
    given = {field: env(pod)[variable(field)] for field in fields if variable(field) in env(pod)}
    return SETTINGS[pod["spec"]["containers"][0]["name"]](**given | {"internal_token": "x" * 32})


def expand(text, variables):
    """As the kubelet does with a container's variables and arguments."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def part_of(resource):
    return resource["metadata"]["labels"].get("app.kubernetes.io/component")


def selects(selector, resource):
    return selector.items() <= resource["metadata"]["labels"].items()
