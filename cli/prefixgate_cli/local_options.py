"""The options of a whole system on this machine."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, FilePath, model_validator

from prefixgate.internal.config.models import ModelSpec, model_list
from prefixgate.internal.config.settings import (
    IGNORED,
    ConnectionOptions,
    DeviceOptions,
    LogLevel,
    Port,
    Positive,
    Repeated,
    RequestOptions,
    Seconds,
    ServedOptions,
    SharedComputeOptions,
    StoreLimits,
    StoreUse,
    per_model,
)
from prefixgate.internal.config.storage import Folder
from prefixgate_cli.options import describe


class WorkerGroup(DeviceOptions):
    """One model's workers."""

    workers: Positive = Field(1, description="How many workers to run for each model.")


def _of_each_group(name: str) -> Any:
    field = WorkerGroup.model_fields[name]
    return per_model(describe(field), *([field.default] if field.default else []))


class LocalOptions(
    RequestOptions, ConnectionOptions, StoreLimits, StoreUse, SharedComputeOptions, ServedOptions
):
    workers: Repeated = _of_each_group("workers")
    device: Repeated = _of_each_group("device")
    dtype: Repeated = _of_each_group("dtype")
    kv_dtype: Repeated = _of_each_group("kv_dtype")
    speculative_tokens: Repeated = _of_each_group("speculative_tokens")
    decoder: Repeated = _of_each_group("decoder")
    kv_blocks: Repeated = _of_each_group("kv_blocks")
    kv_host_bytes: Repeated = _of_each_group("kv_host_bytes")
    tenants: Path | None = Field(
        None, description="The tenants file. Without one, a temporary tenant is made."
    )
    state_dir: Folder | None = Field(
        None, description="A folder that keeps the secret, so that a restart can read --kv-store."
    )
    redis_url: str | None = Field(
        None, repr=False, description="A Redis to use. By default, a private one is started."
    )
    host: str = Field("127.0.0.1", description="Address that the gateway binds to.")
    grpc_port: Port = Field(50051, description="Port of the gRPC API; 0 picks a free one.")
    http_port: Port = Field(8000, description="Port of the OpenAI-compatible API; 0 likewise.")
    metrics_port: Port = Field(9091, description="Port of the gateway's metrics; 0 likewise.")
    tls_cert: FilePath | None = Field(None, description="PEM certificate for the gateway's ports.")
    tls_key: FilePath | None = Field(None, description="PEM private key of --tls-cert.")
    drain_seconds: Seconds = Field(
        5, description="How long requests may finish when stopping, and then writes to the store."
    )
    log_level: LogLevel = Field("info", description="Least severe level that is logged.")
    grpc_only: bool = Field(False, description=IGNORED)

    def groups(self) -> list[tuple[ModelSpec, WorkerGroup]]:
        groups = model_list(dict(self)).read(WorkerGroup, dict(self))
        return list(zip(self.served(), groups, strict=True))

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        self.groups()
        return self

    @model_validator(mode="after")
    def _check_state(self) -> Self:
        if self.state_dir and self.kv_store and self.state_dir.is_relative_to(self.kv_store):
            raise ValueError("--state-dir must not lie in --kv-store: its secret opens the objects")
        return self
