"""The whole system on this machine: Redis and the three services, as child processes."""

import http.client
import json
import os
import ssl
import sys
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

from prefixgate.internal.config.addresses import join_address
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.runtime import tracing
from prefixgate.internal.runtime.listen import listen
from prefixgate.internal.runtime.log_events import LogEvent
from prefixgate.internal.settings.gateway import RequestOptions, ServedModelOptions, WaiverOptions
from prefixgate.internal.settings.service import ConnectionOptions
from prefixgate.internal.settings.store import StoreLimitOptions, WorkerStoreOptions
from prefixgate.internal.settings.worker import NATIVE_ONLY, NEED_THE_PLUGIN, SharedComputeOptions
from prefixgate_cli.common.options import flag, variable
from prefixgate_cli.local.options import LocalOptions
from prefixgate_cli.local.private_redis import start_redis
from prefixgate_cli.local.processes import Child, OnLine, ProcessGroup, free_port, stop_together
from prefixgate_cli.local.state import (
    check_database,
    check_store_folder,
    database_in,
    internal_token,
    load_secret,
    new_secret,
)

__all__ = ["LocalOptions", "LocalSystem", "OnProgress", "spawn_service"]

# Takes the stage that the start has reached, and a detail that changes within the stage.
OnProgress = Callable[[str, str], None]

_EXIT_SECONDS = 1
_LAST_WRITES_SECONDS = 6  # for usage and spans
_GATEWAY_PORTS = ("grpc_port", "http_port", "metrics_port")
_GATEWAY_FIELDS = {
    *(*_GATEWAY_PORTS, "host", "tls_cert", "tls_key", "state_dir", *WaiverOptions.model_fields),
    *(
        *ConnectionOptions.model_fields,
        *RequestOptions.model_fields,
        *ServedModelOptions.model_fields,
    ),
}


def spawn_service(
    group: ProcessGroup,
    name: str,
    command: str,
    settings: Mapping[str, object],
    on_line: OnLine | None = None,
) -> Child:
    """Starts a gateway, a worker or a cache service as a child process.

    Settings go in the environment, where other users cannot read the secrets among them. Repeated
    settings go as flags, since a variable cannot hold an empty value or a newline.
    """
    argv = [sys.executable, "-P", "-m", "prefixgate_cli", command]
    env = {key: value for key, value in os.environ.items() if not key.startswith("PREFIXGATE_")}
    for key, value in settings.items():
        if isinstance(value, tuple):
            argv += [f"{flag(key)}={each}" for each in value]
        elif value is not None:
            env[variable(key)] = str(value)
    return group.spawn(name, argv, env, on_line)


def _worker_settings(
    options: LocalOptions, stock_urls: Collection[str] = ()
) -> list[dict[str, object]]:
    """Returns each worker's own settings.

    An option that needs the plug-in goes only to the workers that can use it. If none can, all get
    it, and so refuse it by name.
    """
    groups = options.groups()
    shared = options.model_dump(
        include={*SharedComputeOptions.model_fields, *WorkerStoreOptions.model_fields}
    )
    for_vllm = {name: value for name, value in shared.items() if name not in NATIVE_ONLY}
    devices = [own.device for _, own, servers in groups if not servers for _ in range(own.workers)]
    shared["colocated_devices"] = ",".join(devices)
    settings: list[dict[str, object]] = []
    for model, own, servers in groups:
        native = [shared | own.model_dump(exclude={"workers"})] * own.workers
        named = {"model": model.source, "model_name": model.name, "revision": model.revision}
        for each in [for_vllm | server.model_dump() for server in servers] or native:
            settings.append(each | named | {"block_size": model.block_size})
    stock = [each for each in settings if each.get("vllm_url") in stock_urls]
    if len(stock) < len(settings):
        for each in stock:
            each.update(dict.fromkeys(NEED_THE_PLUGIN))
    return settings


class LocalSystem:
    """Redis and the three services, as child processes. Leaving its block kills them."""

    def __init__(self, options: LocalOptions, on_line: OnLine | None = None) -> None:
        ports = {name: getattr(options, name) or free_port() for name in _GATEWAY_PORTS}
        found = options.ask_vllm()
        block_sizes = tuple(str(each.block_size) for each in found)
        self.options = options.model_copy(update={**ports, "block_size": block_sizes})
        self._stock_urls = {url for each in found for url in each.stock_urls}
        if options.kv_store:
            check_store_folder(options.kv_store)
        self._secret = load_secret(options.state_dir) if options.state_dir else new_secret()
        kept = database_in(options.state_dir) if options.state_dir else None
        self._database_url = options.database_url or kept
        if self._database_url:
            check_database(self._database_url)
        self.group = ProcessGroup()
        self.tenants = options.tenants or self.group.folder / "tenants.yaml"
        self.metrics_ports = {"gateway": self.options.metrics_port}
        self._on_line = on_line
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
        self.address = join_address(self._host, self.options.grpc_port)

    def url(self, port: int) -> str:
        """Returns the URL of one of the gateway's HTTP ports."""
        return f"{'https' if self.options.tls_cert else 'http'}://{join_address(self._host, port)}"

    def start(self, report: OnProgress = lambda stage, detail: None) -> None:
        """Starts the services, and waits until every worker serves. `self.tenants` must exist."""
        options = self.options
        for name in _GATEWAY_PORTS:  # Before the model loads, and before we poll someone else's.
            listen(options.host, getattr(options, name), flag(name)).close()
        report("starting Redis", "")
        redis_url = options.redis_url or start_redis(self.group, self._on_line)
        common = {"internal_token": internal_token(self._secret), "log_level": options.log_level}
        common |= {"tenants": str(self.tenants), "drain_seconds": str(options.drain_seconds)}
        cache = options.model_dump(include=set(StoreLimitOptions.model_fields)) | {
            "redis_url": redis_url
        }
        address = self._spawn_inner("cache-service", "cache-service", common | cache)

        common |= {"cache_addresses": address}
        workers = [
            self._spawn_inner(f"worker-{number}", "worker", common | own)
            for number, own in enumerate(_worker_settings(options, self._stock_urls), 1)
        ]
        gateway = options.model_dump(include=_GATEWAY_FIELDS)
        gateway |= {"secret": self._secret, "worker_addresses": ",".join(workers)}
        gateway["database_url"] = self._database_url
        spawn_service(self.group, "gateway", "gateway", common | gateway, self._on_line)

        started, models = time.monotonic(), ", ".join(model.name for model in options.served())
        while (serving := self._num_serving()) < len(workers):
            for child in self.group.children.values():
                if not child.is_alive:
                    raise ConfigError(f"{child.name} did not start: {child.exit_reason()}")
            seconds = time.monotonic() - started
            detail = f": {serving} of {len(workers)} workers ready after {seconds:.0f} s"
            report(f"loading {models}", detail)
            time.sleep(0.1)

    def logged(self, *events: LogEvent) -> list[dict[str, Any]]:
        """Returns the services' recent log records of these events."""
        marks = [f'"event": "{event}"' for event in events]
        outputs = [list(child.output) for child in self.group.children.values()]
        lines = [line for output in outputs for line in output if line[:1] == "{"]
        return [json.loads(line) for line in lines if any(mark in line for mark in marks)]

    def takes_chats(self) -> bool:
        """Whether the first model has a chat template. It reads the log, so ask after `start`."""
        first = self.options.served()[0].name
        return all(record["model"] != first for record in self.logged(LogEvent.NO_CHAT_TEMPLATE))

    def drain(self) -> None:
        """Stops the services in order, after their requests and writes of usage, KV and spans."""
        children, seconds = self.group.children, self.options.drain_seconds + _EXIT_SECONDS
        if self._database_url or tracing.is_asked_for():
            seconds += _LAST_WRITES_SECONDS
        others_save = self.options.kv_store or tracing.is_asked_for()
        for stage in ("gateway", "worker", "cache-service") if others_save else ("gateway",):
            stop_together([c for name, c in children.items() if name.startswith(stage)], seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.group.close()

    def _spawn_inner(self, name: str, command: str, settings: Mapping[str, object]) -> str:
        port, self.metrics_ports[name] = free_port(), free_port()
        ports = {"grpc_port": port, "metrics_port": self.metrics_ports[name]}
        spawn_service(self.group, name, command, {**settings, **ports}, self._on_line)
        return f"127.0.0.1:{port}"

    def _num_serving(self) -> int:
        target = (self._host, self.options.metrics_port)
        connection = http.client.HTTPConnection(*target, timeout=2)
        if self.options.tls_cert:
            # It is our own child, whose certificate is for the name that callers use.
            unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(*target, timeout=2, context=unchecked)
        try:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read().decode()
        except (OSError, http.client.HTTPException):
            return 0
        finally:
            connection.close()
        _, found, rest = page.partition('prefixgate_workers{state="serving"} ')
        return int(float(rest.split()[0])) if found else 0
