"""Assigns the vLLM servers of `prefixgate up` to models, and asks each what it is."""

import asyncio
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from pydantic import ValidationError

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.models import ModelSpec
from prefixgate.internal.config.per_model import ModelList, problem_of
from prefixgate.internal.settings.worker import VllmOptions
from prefixgate_cli.common.options import flag


class Found(NamedTuple):
    """What a model's servers say of themselves."""

    block_size: int
    stock_urls: frozenset[str] = frozenset()  # of the servers without the plug-in


def servers_by_model(
    models: ModelList, urls: Sequence[str], endpoints: Sequence[str], api_key: str | None
) -> list[list[VllmOptions]]:
    """Returns each model's vLLM servers, in the order of the models. Raises ValueError."""
    if endpoints and len(endpoints) != len(urls):
        raise ValueError("give --vllm-events once for each --vllm-url, in the same order")
    found: list[list[VllmOptions]] = [[] for _ in models.names]
    for given, endpoint in zip_longest(urls, endpoints):
        named, url = models.split(given, "=")
        if len(found) > 1 and len(named) != 1:
            names = ", ".join(models.names)
            raise ValueError(f"--vllm-url: write MODEL=URL, where MODEL is one of {names}")
        try:
            server = VllmOptions(vllm_url=url, vllm_events=endpoint, vllm_api_key=api_key)
        except ValidationError as error:
            detail = error.errors()[0]
            raise ValueError(f"{flag(str(detail['loc'][0]))}: {problem_of(detail)}") from None
        found[named[0] if named else 0].append(server)
    for name in ("vllm_url", "vllm_events"):
        values = [value for servers in found for each in servers if (value := getattr(each, name))]
        if len(set(values)) < len(values):
            raise ValueError(f"{flag(name)}: each server needs one of its own")
    return found


def ask_servers(model: ModelSpec, servers: Sequence[VllmOptions], *, is_given: bool) -> Found:
    """Asks a model's servers. Raises ConfigError unless they agree on the block size."""
    from prefixgate_worker.vllm import survey
    from prefixgate_worker.vllm.client import Client, Unavailable

    async def ask(url: str, api_key: str | None) -> survey.Server:
        async with Client(url, api_key) as client:
            try:
                return await survey.describe(client, model.source, model.name)
            except Unavailable as error:
                message = f"vLLM at {url} does not answer ({error}); start it first"
                raise ConfigError(message) from None

    urls = {each.vllm_url: each.vllm_api_key for each in servers if each.vllm_url}
    answers = {url: asyncio.run(ask(url, api_key)) for url, api_key in urls.items()}
    sizes = {url: each.block_size for url, each in answers.items()}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{size} at {url}" for url, size in sizes.items())
        raise ConfigError(f"the vLLM servers of {model.name} differ in --block-size: {listed}")
    url, size = sizes.popitem()
    if is_given and size != model.block_size:
        raise survey.other_block_size(url, size, model.block_size)
    return Found(size, frozenset(url for url, each in answers.items() if not each.has_plugin))
