"""The chart's pod of a worker and vLLM."""

import json

from tests.deploy.chart import VLLM, expand, pods

SECOND = "extraModels[0].id=acme/large,extraModels[0].worker.vllm.enabled=true"
STOCK = ("--set", "worker.vllm.plugin=false")


def worker(*values):
    return pods(*VLLM, *values)["worker"]


def vllm(pod):
    return by_name(pod["spec"]["initContainers"])["vllm"]


def flags(pod):
    return dict(expand(word, {}).partition("=")[::2] for word in vllm(pod)["args"][1:])


def by_name(items):
    return {each["name"]: each for each in items}


def extra_args(*words):
    return "--set-json", f"worker.vllm.extraArgs={json.dumps(words)}"
