"""A real vLLM server on this machine's CPU."""

import asyncio
import contextlib
import json
import os
import tempfile
from pathlib import Path

import httpx

from tests.support.needs import missing
from tests.support.ports import free_port
from tests.support.vllm.forks import Process
from tests.support.vllm.memory import Memory
from tests.support.vllm.releases import INSTALLED, NEWEST
from tests.support.vllm.remote import Remote

_PLUGIN = "prefixgate_worker.vllm_plugin.launcher:main"
_STOCK = "vllm.entrypoints.cli.main:main"
CPU_FLAGS = [
    *("--dtype", "float32"),
    *("--num-gpu-blocks-override", "513", "--kv-cache-memory-bytes", "1G"),
    *("--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}'),
    *("--kernel-config", '{"enable_jit_warmup": false}'),
    *("--worker-extension-cls", "tests.support.vllm.cpu.memory.MemoryProbe"),
    *("--async-scheduling", "--disable-uvicorn-access-log"),
]
_STOCK_FLAGS = [
    *("--enable-prefix-caching", "--enable-prompt-tokens-details"),
    *("--structured-outputs-config", '{"backend": "guidance"}'),
]
_VARIABLES = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_SERVER_DEV_MODE": "1"}
_START_SECONDS = 300
_SHOWN_LINES = 200

RUNNING = []


class Vllm(Remote):
    """`async with Vllm(model, "--max-num-seqs", "4").running() as vllm` serves that model.

    It is `prefixgate-vllm serve`, or with `plugin=False` a stock `vllm serve` with the flags of
    docs/vllm.md. It has float32, async scheduling and 512 usable blocks of 16 tokens, unless
    `flags` say otherwise. `variables` are added to its environment. `memory` looks into its KV.

    vLLM forks its engine and ranks here, which saves their imports. In production it spawns them,
    as it does with `variables={"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}`.
    """

    def __init__(
        self, model, *flags, plugin=True, release=NEWEST, variables=(), port=None, events=None
    ):
        port = port or free_port()
        events = None if plugin else events or f"tcp://127.0.0.1:{free_port()}"
        super().__init__(f"http://127.0.0.1:{port}", events)
        self.model, self.release, self.process = model, release, None
        self.flags = [*CPU_FLAGS, "--host", "127.0.0.1", "--port", port, "--block-size", "16"]
        if not plugin:
            config = json.dumps({"enable_kv_cache_events": True, "endpoint": events})
            self.flags += [*_STOCK_FLAGS, "--kv-events-config", config]
        self.flags += flags
        self.triton = "--speculative-config" in flags  # The other runner refuses to speculate.
        self.memory = Memory(self.url)
        self.main = _PLUGIN if plugin else _STOCK
        self.variables = _VARIABLES | dict(variables)
        self.log = None  # a path, within `running`

    @property
    def argv(self):
        return ["vllm", "serve", *map(str, [self.model, *self.flags])]

    @contextlib.asynccontextmanager
    async def running(self):
        """A test that fails meanwhile shows the end of the log."""
        with tempfile.TemporaryDirectory(prefix="vllm-") as folder:
            self.log = Path(folder, "log")
            self.log.touch()
            RUNNING.append(self)
            try:
                await self.start()
                yield self
            except BaseException:
                print(self.log_tail())
                raise
            finally:
                RUNNING.remove(self)
                await self.kill()

    async def start(self):
        """Returns once it serves. If it ends first, raises `ChildProcessError` with its log."""
        if not INSTALLED.exists():
            missing("vLLM is not installed: run make install-vllm")
        variables = {"VLLM_RPC_BASE_PATH": str(self.log.parent)} | self.variables
        order = {"main": self.main, "argv": self.argv, "variables": variables}
        self.process = Process(self.release, self.triton, log=str(self.log), **order)
        async with asyncio.timeout(_START_SECONDS), httpx.AsyncClient(trust_env=False) as http:
            while not self.process.has_ended:
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(f"{self.url}/health")).is_success:
                        return
                await asyncio.sleep(0.1)
        raise ChildProcessError(f"vLLM ended with {self.process.returncode}\n{self.log_tail()}")

    async def kill(self):
        """Kills all of its processes. `start` then serves on the same port again."""
        if process := self.process:
            self.process = None
            await process.kill()

    def send_signal(self, number):
        """Signals all of its processes."""
        os.killpg(self.process.pid, number)

    def log_tail(self):
        lines = self.log.read_text(errors="replace").splitlines()
        return "\n".join([line for line in lines if " Route: /" not in line][-_SHOWN_LINES:])
