"""Runs each example as its reader would, with the real tokenizer."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import ROOT, program
from tests.support.system import key_of

EXAMPLES = [
    pytest.param(path, id=path.name, marks=[pytest.mark.slow] if path.suffix == ".sh" else [])
    for path in sorted((ROOT / "examples").iterdir())
    # test_granite runs agent.py on a model that calls tools, and test_packaging runs billing.py.
    if path.suffix in (".py", ".sh") and path.name not in ("agent.py", "billing.py")
]


@pytest.mark.parametrize("example", EXAMPLES)
async def test_its_second_request_hits(start, real_model, example):
    command, path = [sys.executable, example], os.environ["PATH"]
    if example.suffix == ".sh":
        command, path = [example], f"{Path(program(example.stem)).parent}{os.pathsep}{path}"
    system = await start(model=real_model)
    env = os.environ | {
        "PATH": path,
        "no_proxy": "127.0.0.1",
        "PREFIXGATE_API_KEY": key_of("a"),
        "PREFIXGATE_ADDRESS": system.gateway.address,
        "PREFIXGATE_BASE_URL": f"{system.http_url}/v1",
    }
    printed = await asyncio.to_thread(subprocess.check_output, command, env=env, text=True)
    hits = [int(n) for n in re.findall(r'cached_?tokens"?: ?(\d+)', printed, re.IGNORECASE)]
    assert hits[-1] >= 32
    assert "None\n" not in printed  # A choice's last delta has no content.
    assert await system.gateway.metric("prefixgate_cached_tokens_total") == hits[-1]
    assert await system.gateway.metric("prefixgate_requests_total", code="OK") == 2
