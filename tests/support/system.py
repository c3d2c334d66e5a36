"""The three services in the test's own process, over real gRPC and a real Redis.

Workers are model-free unless `model_free=False`. Their answer is `expected_tokens`, a checksum of
what their blocks really hold, so a wrong block shows as a wrong answer.
"""

import asyncio
import json
import random
import time

import grpc
import httpx
from prometheus_client.parser import text_string_to_metric_families

from prefixgate import AsyncClient
from prefixgate.internal.cache.hashing import PUBLIC, pack_tokens
from prefixgate.internal.config.tenants import key_digest
from prefixgate.internal.settings.cache_service import CacheSettings
from prefixgate.internal.settings.gateway import GatewaySettings
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.v1 import admin_pb2, admin_pb2_grpc, gateway_pb2_grpc
from prefixgate_cache.server import run_cache_service
from prefixgate_gateway.app import run_gateway
from prefixgate_worker.app import run_worker
from prefixgate_worker.model_free import next_token
from tests.support.ports import free_port

B = 16  # the block size
VOCAB = 259  # the tiny checkpoints'
ADMIN = "_admin"
GREEDY = {"temperature": 0, "ignore_eos": True}
_NATIVE = {"model_free": True, "kv_blocks": 256, "device": "cpu"}
_KINDS = {
    "cache_services": (CacheSettings, run_cache_service),
    "workers": (WorkerSettings, run_worker),
    "gateways": (GatewaySettings, run_gateway),
}


def key_of(tenant):
    return f"key-of-{tenant}"


def auth(tenant):
    return (("authorization", f"Bearer {key_of(tenant)}"),)


def tokens(count, seed):
    """Random token ids, none of them special."""
    return random.Random(seed).choices(range(3, VOCAB), k=count)


def expected_tokens(token_ids, count, vocab_size=VOCAB):
    """A model-free worker's greedy answer."""
    context = list(token_ids)
    for _ in range(count):
        context.append(next_token(pack_tokens(context), vocab_size))
    return context[len(token_ids) :]


async def cached(client, token_ids, **options):
    """Sends a request to model-free workers, checks the answer, and returns its cached tokens."""
    answer = await client.generate(token_ids=token_ids, **{"max_tokens": 1, **GREEDY} | options)
    if not options.get("temperature"):
        assert answer.token_ids == expected_tokens(token_ids, len(answer.token_ids))
    return answer.usage.cached_tokens


def write_tenants(path, tenants, public_prefixes=()):
    """`tenants` maps names to quotas. Each gets the key `key_of(name)`."""

    def keys(name):
        return [{"id": "k1", "sha256": key_digest(key_of(name))}]

    content = {
        "tenants": {name: {"keys": keys(name), **quota} for name, quota in tenants.items()},
        "admin_keys": keys(ADMIN),
        "public_prefixes": list(public_prefixes),
    }
    path.write_text(json.dumps(content))


async def eventually(condition, seconds=30):
    """Polls `condition`, which may be async, and returns its first true value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        await asyncio.sleep(0.02)


async def reaches(service, value, name, **labels):
    """Waits until a metric of `service` has this value."""

    async def is_there():
        return await service.metric(name, **labels) == value

    await eventually(is_there)


def parse_metrics(page):
    return [s for family in text_string_to_metric_families(page) for s in family.samples]


class Service:
    """One running service. `inner` is what its `run` yields."""

    def __init__(self, settings, run):
        self.settings = settings
        self.address = f"{settings.host}:{settings.grpc_port}"
        self._run = run

    @property
    def engine(self):
        """A native worker's."""
        return self.inner.engine.engine

    async def start(self):
        started, self._stop = asyncio.get_running_loop().create_future(), asyncio.Event()

        async def run():
            async with self._run(self.settings) as inner:
                started.set_result(inner)
                await self._stop.wait()

        self._task = asyncio.create_task(run())
        await asyncio.wait([started, self._task], return_when=asyncio.FIRST_COMPLETED)
        self.inner = started.result() if started.done() else self._task.result()
        return self

    async def stop(self):
        """As on SIGTERM. Raises whatever ended the service early."""
        self._stop.set()
        await self._task

    @property
    def model(self):
        """A gateway's first model."""
        return self.inner.models.find("")

    async def samples(self):
        url = f"http://{self.settings.host}:{self.settings.metrics_port}/metrics"
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            return parse_metrics((await http.get(url)).text)

    async def metric(self, name, **labels):
        """Sums the scraped samples that have these labels."""
        samples = [s for s in await self.samples() if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


class System:
    def __init__(self, folder, *, tenants=None, public_prefixes=(), models=None, **settings):
        """`settings` go to each service that has them.

        `models` maps served names to folders, in place of `model`. Each then gets the workers that
        `start` is asked for, and `add_worker` adds to one of them.
        """
        self.models = models
        self.tenants_file = folder / "tenants.yaml"
        write_tenants(self.tenants_file, tenants or {"a": {}, "b": {}}, public_prefixes)
        self.settings = {
            "tenants": self.tenants_file,
            "state_dir": folder / "state",
            "secret": "a-secret-for-tests",
            "internal_token": "a-token-for-tests",
            "model_name": "tiny",
            **({} if "vllm_url" in settings else _NATIVE),
            "drain_seconds": 0,
            "index_timeout_seconds": 2,  # A busy test machine is not an outage.
            **settings,
            "model": str(settings["model"]),
        }
        known = {name for model, _ in _KINDS.values() for name in model.model_fields}
        assert self.settings.keys() <= known
        self.cache_services, self.workers, self.gateways = [], [], []
        self._closers = []

    async def start(self, workers, gateways, cache_services):
        for _ in range(cache_services):
            await self.add("cache_services")
        self.settings.setdefault("cache_addresses", _joined(self.cache_services))
        for name in self.models or [None]:
            for _ in range(workers):
                await (self.add_worker(name) if name else self.add("workers"))
        self.settings.setdefault("worker_addresses", _joined(self.workers))
        for _ in range(gateways):
            await self.add("gateways")
        await self.serving(len(self.workers))

    async def add(self, kind, **overrides):
        model, run = _KINDS[kind]
        service = await Service(self.settings_for(model, overrides), run).start()
        getattr(self, kind).append(service)
        return service

    async def add_worker(self, name, **overrides):
        own = {"model": str(self.models[name]), "model_name": name}
        return await self.add("workers", **own | overrides)

    def settings_for(self, kind, overrides):
        ports = {name: free_port() for name in kind.model_fields if name.endswith("_port")}
        given = {name: value for name, value in self.settings.items() if name in kind.model_fields}
        if self.models and kind is GatewaySettings:
            given |= {"model": [*self.models.values()], "model_name": [*self.models]}
        return kind(**given | ports | overrides)

    async def serving(self, count):
        await eventually(lambda: all(g.inner.registry.num_serving == count for g in self.gateways))

    async def stop(self):
        while self._closers:
            await self._closers.pop()()
        await asyncio.gather(*(each.stop() for each in self.gateways + self.workers))
        await asyncio.gather(*(each.stop() for each in self.cache_services))

    @property
    def gateway(self):
        return self.gateways[0]

    @property
    def engine(self):
        return self.workers[0].engine

    @property
    def outbox(self):
        return self.workers[0].inner.outbox

    @property
    def http_url(self):
        return f"http://127.0.0.1:{self.gateway.settings.http_port}"

    def closing(self, close):
        """`close` is awaited before the services stop."""
        self._closers.append(close)

    def client(self, tenant="a", gateway=0):
        client = AsyncClient(self.gateways[gateway].address, key_of(tenant))
        self._closers.append(client.close)
        return client

    def channel(self, address=None):
        channel = grpc.aio.insecure_channel(address or self.gateway.address)
        self._closers.append(channel.close)
        return channel

    def stub(self):
        return gateway_pb2_grpc.GatewayServiceStub(self.channel())

    async def admin(self, method, **fields):
        call = getattr(admin_pb2_grpc.AdminServiceStub(self.channel()), method)
        return await call(getattr(admin_pb2, f"{method}Request")(**fields), metadata=auth(ADMIN))

    async def settled(self, seconds=10):
        """Waits until index and workers agree, and nothing is leased or referenced."""

        async def is_settled():
            check = await self.admin("CheckIndex")
            pools = [worker.inner.engine.cache.pool for worker in self.workers]
            holdings = [h for p in pools for tenant, h in p.holdings.items() if tenant != PUBLIC]
            return check.clean and not check.leases and not any(h.num_referenced for h in holdings)

        await eventually(is_settled, seconds)


def _joined(services):
    """With none, a port on which nothing listens."""
    return ",".join(each.address for each in services) or f"127.0.0.1:{free_port()}"
