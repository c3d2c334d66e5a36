"""The blocking client. The system tests use the async one throughout."""

import asyncio
import inspect
import subprocess
import sys

import grpc
import pytest

from prefixgate import AsyncClient, Client, Error
from tests.support.system import GREEDY, eventually, expected_tokens, key_of, tokens


async def test_the_blocking_client_makes_every_call(start, monkeypatch):
    system, prompt = await start(), tokens(50, 1)
    monkeypatch.setenv("PREFIXGATE_ADDRESS", system.gateway.address)
    monkeypatch.setenv("PREFIXGATE_API_KEY", key_of("a"))

    def use():
        with Client() as client:
            assert client.warm(token_ids=prompt, pin_seconds=60).warmed_tokens == 48
            answer = client.generate(token_ids=prompt, max_tokens=5, request_id="r1", **GREEDY)
            assert answer.token_ids == expected_tokens(prompt, 5)
            assert (answer.request_id, answer.finish_reason, answer.miss_reason) == (
                "r1",
                "length",
                "none",
            )
            assert (answer.usage.cached_tokens, answer.logprobs) == (48, [])
            assert client.cache_status().pinned_tokens == 48
            assert client.purge() == 48
            with pytest.raises(Error) as caught:
                client.generate("x", temperature=3)
            assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT

    await asyncio.to_thread(use)


async def test_closing_a_stream_cancels_the_request(start):
    system = await start(model_free_step_seconds=0.01)
    with Client(system.gateway.address, api_key=key_of("a")) as client:
        stream = client.stream("x", max_tokens=4000, **GREEDY)
        await asyncio.to_thread(next, stream)
        stream.close()
        await eventually(lambda: not system.engine.requests())


def test_both_clients_take_the_same_arguments():
    for name in ("__init__", "generate", "stream", "warm", "purge", "cache_status"):
        blocking, asynchronous = (
            inspect.signature(getattr(c, name)) for c in (Client, AsyncClient)
        )
        assert blocking.parameters == asynchronous.parameters


def test_the_client_and_the_cli_import_no_service_dependency():
    heavy = {"torch", "transformers", "redis", "structlog", "prometheus_client", "numpy"}
    program = "import sys, prefixgate, prefixgate_cli.main; print(*sys.modules)"
    assert not heavy & set(
        subprocess.check_output([sys.executable, "-c", program], text=True).split()
    )
