"""The options of a whole system on this machine."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, FilePath, model_validator

from prefixgate.internal.config.models import ModelSpec, model_list
from prefixgate.internal.config.storage import Folder
from prefixgate.internal.settings.fields import (
    LogLevel,
    Port,
    Positive,
    Repeated,
    Seconds,
    per_model,
)
from prefixgate.internal.settings.gateway import (
    DatabaseOptions,
    RequestOptions,
    ServedModelOptions,
    WaiverOptions,
)
from prefixgate.internal.settings.service import ConnectionOptions
from prefixgate.internal.settings.store import StoreLimitOptions, WorkerStoreOptions
from prefixgate.internal.settings.worker import (
    DeviceOptions,
    SharedComputeOptions,
    VllmKeyOptions,
    VllmOptions,
    refuse_native_options,
)
from prefixgate_cli.common.options import describe
from prefixgate_cli.local import vllm


class WorkerGroup(DeviceOptions):
    """The options of one model's workers."""

    workers: Positive = Field(1, description="How many workers to run for each model.")


class Group(NamedTuple):
    """One model, with its workers' options."""

    model: ModelSpec
    own: WorkerGroup
    servers: list[VllmOptions]  # With none, its workers are native.


def _of_each_group(name: str) -> Any:
    field = WorkerGroup.model_fields[name]
    return per_model(describe(field), *([field.default] if field.default else []))


class LocalOptions(
    DatabaseOptions,
    WaiverOptions,
    VllmKeyOptions,
    RequestOptions,
    ConnectionOptions,
    StoreLimitOptions,
    WorkerStoreOptions,
    SharedComputeOptions,
    ServedModelOptions,
):
    """Every option of `prefixgate up`."""

    workers: Repeated = _of_each_group("workers")
    device: Repeated = _of_each_group("device")
    dtype: Repeated = _of_each_group("dtype")
    kv_dtype: Repeated = _of_each_group("kv_dtype")
    speculative_tokens: Repeated = _of_each_group("speculative_tokens")
    decoder: Repeated = _of_each_group("decoder")
    kv_blocks: Repeated = _of_each_group("kv_blocks")
    kv_host_bytes: Repeated = _of_each_group("kv_host_bytes")
    vllm_url: Repeated = Field(
        (),
        description="URL, or MODEL=URL: a vLLM server to serve that model through, in place of "
        "loading it. Repeat it for several; each gets a worker.",
    )
    vllm_events: Repeated = Field(
        (),
        description="The endpoint in a stock vLLM's --kv-events-config, once for each --vllm-url. "
        "With the plug-in in vLLM, it is ignored.",
    )
    tenants: Path | None = Field(
        None, description="The tenants file. Without one, a temporary tenant is made."
    )
    state_dir: Folder | None = Field(
        None,
        description="A folder for the secret, which a restart needs to read --kv-store, and for "
        "the usage journal. Without --database-url, it also holds the database.",
    )
    redis_url: str | None = Field(
        None, repr=False, description="A Redis to use. By default, a private one is started."
    )
    host: str = Field("127.0.0.1", description="Address that the gateway binds to.")
    grpc_port: Port = Field(50051, description="Port of the gRPC API; 0 picks a free one.")
    http_port: Port = Field(8000, description="Port of the OpenAI-compatible API; 0 picks one.")
    metrics_port: Port = Field(9091, description="Port of the gateway's metrics; 0 picks one.")
    tls_cert: FilePath | None = Field(None, description="PEM certificate for the gateway's ports.")
    tls_key: FilePath | None = Field(None, description="PEM private key of --tls-cert.")
    drain_seconds: Seconds = Field(
        5, description="How long requests may finish when stopping, and then writes to the store."
    )
    log_level: LogLevel = Field("info", description="Least severe level that is logged.")

    def groups(self) -> list[Group]:
        """Returns a group of workers for each model, in the order of --model."""
        models = model_list(dict(self))
        own = models.read(WorkerGroup, dict(self))
        servers = vllm.servers_by_model(models, self.vllm_url, self.vllm_events, self.vllm_api_key)
        return [*map(Group, self.served(), own, servers)]

    def ask_vllm(self) -> list[vllm.Found]:
        """Returns what each model's vLLM servers say, in the order of --model. Raises ConfigError.

        A native model has its own block size.
        """
        given = self.block_size if "block_size" in self.model_fields_set else ()
        stated = model_list(dict(self)).spread("--block-size", given)
        return [
            vllm.ask_servers(model, servers, is_given=bool(size))
            if servers
            else vllm.Found(model.block_size)
            for (model, _, servers), size in zip(self.groups(), stated, strict=True)
        ]

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        groups = self.groups()
        for _, own, servers in groups:
            if servers:
                refuse_native_options(dict(own))
                if own.workers not in (1, len(servers)):
                    raise ValueError("--workers: each --vllm-url gets one worker; leave it out")
        if all(group.servers for group in groups):
            refuse_native_options(self.model_dump(exclude=set(WorkerGroup.model_fields)))
        return self

    @model_validator(mode="after")
    def _check_state(self) -> Self:
        if self.state_dir and self.kv_store and self.state_dir.is_relative_to(self.kv_store):
            raise ValueError("--state-dir must not lie in --kv-store: its secret opens the objects")
        return self
