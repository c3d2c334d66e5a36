"""`prefixgate smoke-test`, against the three services."""

import asyncio
import re

from prefixgate_cli.remote import smoke
from tests.support import cli
from tests.support.certificates import make_certificates
from tests.support.system import cached, key_of, tokens


async def smoke_test(system, *flags):
    return await cli.run_against(system, key_of("a"), "smoke-test", *flags)


def models_that_hit(result):
    return re.findall(r"^(\S+): [1-9]\d* of \d+ tokens hit", result.stdout, re.MULTILINE)


async def test_each_model_hits_and_only_the_tests_own_scope_is_purged(start, tiny_model):
    system = await start(models={"x": tiny_model, "y": tiny_model}, model_alias=["also=y"])
    client = system.client()
    await cached(client, tokens(50, 1))
    held = (await client.cache_status()).held_tokens

    result = await smoke_test(system)
    assert (result.returncode, models_that_hit(result)) == (0, ["x", "y"])
    assert (await client.cache_status()).held_tokens == held
    assert await cached(client, tokens(50, 1))

    result = await smoke_test(system, "--request-model=also", "--skip-purge")
    assert (result.returncode, models_that_hit(result)) == (0, ["y"])
    assert (await client.cache_status()).held_tokens > held

    result = await smoke_test(system, "--request-model=z")
    assert result.returncode == 1 and "serves x, y, also, and not z" in result.stderr


async def test_a_miss_fails(start):
    system = await start(tenants={"a": {"max_cached_tokens_per_worker": 0}})
    result = await smoke_test(system)
    assert result.returncode == 1 and "tiny: the second request missed the cache" in result.stderr


async def test_a_model_without_a_worker_fails_unless_one_comes_in_time(start, monkeypatch):
    monkeypatch.setattr(smoke, "_RETRY_SECONDS", 0.02)
    system = await start()
    await system.workers[0].stop()
    await system.serving(0)
    result = await smoke_test(system)
    assert result.returncode == 1 and "tiny: UNAVAILABLE" in result.stderr
    assert "the purge failed: UNAVAILABLE" in result.stderr

    waiting = asyncio.ensure_future(smoke_test(system, "--wait-seconds=60"))
    await system.workers[0].start()
    assert (await waiting).returncode == 0


async def test_the_certificate_may_have_another_name_than_the_address(start, tmp_path):
    ca, cert, key = make_certificates(tmp_path, "llm.test")
    system = await start(tls_cert=cert, tls_key=key, internal_ca=ca)
    result = await smoke_test(system, f"--ca-file={ca}", "--tls-server-name=llm.test")
    assert models_that_hit(result) == ["tiny"]
    result = await smoke_test(system, f"--ca-file={ca}", "--tls-server-name=other.test")
    assert result.returncode == 1 and "UNAVAILABLE" in result.stderr
