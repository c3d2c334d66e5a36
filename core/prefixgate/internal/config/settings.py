"""The services' options. The CLI makes a flag and a PREFIXGATE_* variable of each field."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    model_validator,
)

from prefixgate.internal.config.database import DatabaseUrl
from prefixgate.internal.config.models import DEFAULT_BLOCK_SIZE, BlockSize, ModelSpec, model_specs
from prefixgate.internal.config.per_model import flag_of
from prefixgate.internal.config.storage import Folder, Size, StoreLocation
from prefixgate.internal.config.vllm import ApiKey, EventsEndpoint, ServerUrl

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTERNAL = "Internal."  # A description that starts so hides the flag, and promises nothing.
IGNORED = f"{INTERNAL} Does nothing; accepted so that commands which pass it still run."

_TENANT_LABELS = "Tenants with their own metric series. The rest count as _other."
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_addresses(addresses: str) -> str:
    for address in addresses.split(","):
        split_address(address)
    return addresses


def _check_credential(value: str) -> str:
    value = value.strip()  # A Secret made from a file often ends in a newline.
    if len(value) < 16 or not (value.isascii() and value.isprintable()):
        raise ValueError("must be at least 16 printable ASCII characters")
    return value


def _as_browsers_send(origins: tuple[str, ...]) -> tuple[str, ...]:
    """An origin is compared as text, so another spelling of it would silently match nothing."""
    spelt = []
    for given in origins:
        if not _ORIGIN.fullmatch(origin := given.strip().lower().removesuffix("/")):
            raise ValueError(f"{given!r} is not one origin: SCHEME://HOST, SCHEME://HOST:PORT or *")
        spelt.append(origin.removesuffix(_USUAL_PORTS.get(origin.partition(":")[0], "")))
    return tuple(spelt)


def _as_values(given: object) -> list[str]:
    """A variable has one value on each line, since a folder's name may hold spaces and commas."""
    if isinstance(given, list | tuple):
        return [str(value) for value in given]
    lines = [] if given is None else str(given).split("\n")
    return [line.removesuffix("\r") for line in lines if line.strip()]


def _only_model(given: str) -> str:
    """The variable may have been set for a gateway."""
    if len(models := _as_values(given)) != 1:
        raise ValueError(f"this command takes one model, not {len(models)}")
    return models[0]


Repeated = Annotated[tuple[str, ...], BeforeValidator(_as_values)]
Port = Annotated[int, Field(ge=0, le=65535)]
Positive = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0)]
Timeout = Annotated[float, Field(ge=0.001, le=1_000_000)]
Addresses = Annotated[str, AfterValidator(_check_addresses)]
Credential = Annotated[str, AfterValidator(_check_credential), Field(repr=False)]
LogLevel = Literal["debug", "info", "warning", "error"]


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=()
    )


class ModelOptions(Options):
    """One model, as a worker takes it."""

    model: Annotated[str, AfterValidator(_only_model)] = Field(
        DEFAULT_MODEL, description="Hugging Face model id, or a checkpoint folder."
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a hub model.")
    block_size: BlockSize = Field(DEFAULT_BLOCK_SIZE, description="Tokens per cache block.")


def per_model(description: str, *default: object) -> Any:
    """Declares an option that each of several models can have its own value of."""
    return Field(tuple(map(str, default)), description=f"{description} Also as MODEL=VALUE.")


class ServedOptions(Options):
    """The models behind a gateway."""

    model: Repeated = Field(
        (DEFAULT_MODEL,),
        description="Hugging Face model id, or a checkpoint folder. Repeat it for several; "
        "the first answers a request that names none.",
    )
    model_name: Repeated = per_model(
        "What callers and metrics call the model. By default, --model."
    )
    model_alias: Repeated = Field(
        (), description="NAME=MODEL: another name for a model, sharing its cache. May be repeated."
    )
    revision: Repeated = per_model("Branch, tag or commit of a hub model.")
    block_size: Repeated = per_model("Tokens per cache block.", DEFAULT_BLOCK_SIZE)
    chat_template: Repeated = per_model("A Jinja file that replaces the model's chat template.")
    template_option: Repeated = Field(
        (),
        description="KEY=VALUE, or MODEL:KEY=VALUE: a variable of the chat template. "
        "VALUE is JSON, or else text. May be repeated.",
    )
    sampling_defaults: Repeated = per_model(
        "openai, or model for the temperature, top_p and top_k in generation_config.json.", "openai"
    )

    def served(self) -> list[ModelSpec]:
        return model_specs(dict(self))

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        self.served()
        return self


class DeviceOptions(Options):
    """What `up` can choose for each model's workers."""

    device: str = Field(
        "auto", description="auto, cpu, cuda or cuda:N. auto takes CUDA if present."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="auto is float32 on a CPU; on CUDA bfloat16, or float16 if the card lacks it.",
    )
    kv_dtype: Literal["auto", "float16"] = Field(
        "auto", description="Type of the cached KV. auto is --dtype; float16 halves float32's size."
    )
    speculative_tokens: int | None = Field(
        None,
        ge=0,
        le=64,
        description="Most tokens that a step guesses from a request's own context; 0 is off. "
        "By default 7 where answers are identical, and otherwise 0.",
    )
    decoder: Literal["auto", "native", "transformers"] = Field(
        "auto", description="Whose code runs the model. auto takes native wherever it can serve."
    )
    kv_blocks: Positive | None = Field(
        None, description="Blocks on each worker's device. By default, sized from free memory."
    )
    kv_host_bytes: Size | None = Field(
        None, description="Host memory that extends each worker's pool, such as 20GiB."
    )


class StoreOptions(Options):
    kv_store: StoreLocation | None = Field(
        None,
        description="Where KV outlives the workers: a folder, or s3://BUCKET/PREFIX. "
        "The same for all workers and cache services.",
    )
    kv_store_ignore_version_ids: bool = Field(
        False,
        description="Accepts a bucket whose server gives version ids, but keeps no old versions.",
    )


class StoreLimits(StoreOptions):
    """What the cache service holds the store to."""

    kv_store_bytes: Size = Field(
        "20GiB", validate_default=True, description="The most that the store keeps."
    )
    kv_store_protection_seconds: Seconds = Field(
        86_400, description="How long a tenant's share of the store protects what is not used."
    )

    @model_validator(mode="after")
    def _check_limit(self) -> Self:
        if self.kv_store and self.kv_store_bytes < 1 << 10:
            raise ValueError("--kv-store-bytes must be at least 1KiB; give it a unit, as in 20GiB")
        return self


class StoreUse(StoreOptions):
    """How a worker reads and writes the store."""

    kv_store_buffer_bytes: Size = Field(
        "1GiB",
        validate_default=True,
        description="A worker's memory for reads and writes of the store that are in flight.",
    )
    kv_store_wait_seconds: Seconds = Field(
        0.05,
        description="How much slower than computing a load may be, and still be chosen.",
    )


class SharedComputeOptions(Options):
    """What `up` gives all workers alike."""

    kv_memory_fraction: float | None = Field(
        None, gt=0, le=1, description="Part of free memory for the pool, without --kv-blocks."
    )
    exact: bool = Field(
        False,
        description="Demands answers that are identical to the last bit. On CUDA it picks slower "
        "kernels. A worker that cannot give them does not start.",
    )
    threads: Positive | None = Field(
        None, description="CPU threads for the model. By default, the cores available."
    )
    step_tokens: Positive | None = Field(
        None,
        description="Tokens that a step aims at. Every decoding request gets one, and prompts at "
        "least a quarter of this, so many decodes can exceed it. "
        "By default, chosen for the device. With vLLM, the prompt tokens that may wait in it.",
    )
    max_running_requests: Positive = Field(64, description="Most requests in one batch.")
    max_waiting_requests: Positive = Field(256, description="Longest queue of one tenant.")
    protection_seconds: Seconds = Field(
        300, description="How long a tenant's share protects a block that is not used."
    )
    scheduling: Literal["fair", "first-come"] = Field(
        "fair", description=f"{INTERNAL} first-come is the benchmarks' baseline."
    )
    model_free: bool = Field(
        False, description=f"{INTERNAL} Answers with checksums of the blocks; loads no weights."
    )
    model_free_step_seconds: Seconds = Field(0, description=f"{INTERNAL} Slows each such step.")


class ComputeOptions(SharedComputeOptions, DeviceOptions):
    """How a worker uses its machine."""


# What tells the native engine how to compute. vLLM has flags of its own for that.
NATIVE_ONLY = (
    *DeviceOptions.model_fields,
    *("kv_store", "kv_memory_fraction", "exact", "threads", "protection_seconds"),
    *("scheduling", "model_free"),
)


def refuse_native_options(values: Mapping[str, object]) -> None:
    """Raises ValueError for those that are not at their defaults."""
    fields = WorkerSettings.model_fields
    given = [
        name for name in NATIVE_ONLY if name in values and values[name] != fields[name].default
    ]
    if given:
        flags = ", ".join(map(flag_of, given))
        raise ValueError(f"{flags} cannot be used with --vllm-url, where vLLM runs the model")


class VllmKey(Options):
    vllm_api_key: ApiKey | None = Field(
        None, repr=False, description="The key that vLLM was given as its --api-key, if any."
    )


class VllmOptions(VllmKey):
    vllm_url: ServerUrl | None = Field(
        None, description="A vLLM server to serve through. The worker then loads no weights."
    )
    vllm_events: EventsEndpoint | None = Field(
        None,
        description="The endpoint in vLLM's --kv-events-config. Routing then follows its cache.",
    )

    @model_validator(mode="after")
    def _check_events(self) -> Self:
        if self.vllm_events and not self.vllm_url:
            raise ValueError("--vllm-events needs --vllm-url")
        return self


class OptIns(Options):
    """What an operator accepts of workers that cannot do everything, as vLLM cannot."""

    purge_without_erasing: bool = Field(
        False, description="Lets a purge succeed on a worker that only makes blocks unreachable."
    )
    route_without_quotas: bool = Field(
        False,
        description="Sends a tenant to workers that keep no reservation, ceiling or idle TTL.",
    )


class DatabaseOptions(Options):
    database_url: DatabaseUrl | None = Field(
        None,
        repr=False,
        description="Keeps usage, and the tenants made through the API: "
        "postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE.",
    )


class ConnectionOptions(Options):
    """What any caller may take of a port, before it has shown a key."""

    max_connections: int = Field(
        4096, ge=4, le=2**20, description="Most connections to the gRPC port, and to the HTTP port."
    )
    header_seconds: Timeout = Field(
        10, description="Time for a connection's handshake, and for a request's headers."
    )
    body_seconds: Timeout = Field(60, description="Time for a request's body or message.")
    idle_connection_seconds: Timeout = Field(
        650, description="How long an unused connection stays. Keep it above the load balancer's."
    )


class RequestOptions(Options):
    """What a gateway lets a caller send."""

    max_request_bytes: int = Field(
        4 * 1024 * 1024, ge=1024, le=2**26, description="Largest gRPC message or HTTP body."
    )
    max_streams: int | None = Field(
        None,
        ge=1,
        le=2**20,
        description="Most calls at once on a gRPC connection. By default, fitted to the tenants.",
    )
    max_cache_calls: Positive = Field(
        8,
        description="Most purges that a tenant may run at once; likewise status and usage calls.",
    )
    stall_seconds: Timeout = Field(
        300, description="How long an answer waits for a caller that has stopped reading it."
    )
    clamp_max_tokens: bool = Field(
        False, description="Cuts a max_tokens that is too large to the room left in the context."
    )
    cors_origin: Annotated[Repeated, AfterValidator(_as_browsers_send)] = Field(
        (),
        description="An origin whose web pages may call the HTTP API, or * for any. "
        "May be repeated.",
    )


class ServiceSettings(ConnectionOptions):
    host: str = Field("127.0.0.1", description="Address that every listener binds to.")
    grpc_port: Port
    metrics_port: Port
    internal_token: Credential = Field(
        description="Shared by all three services, and sent with every call between them."
    )
    tls_cert: FilePath | None = Field(
        None, description="PEM certificate chain. Turns on TLS on every listener."
    )
    tls_key: FilePath | None = Field(None, description="PEM private key of --tls-cert.")
    internal_ca: FilePath | None = Field(
        None, description="PEM roots that sign the other services. Turns on TLS towards them."
    )
    internal_tls_name: str | None = Field(
        None, description="Name in the other services' certificates. By default, the host dialled."
    )
    mutual_tls: bool = Field(
        False, description="Internal calls present, and require, a certificate from --internal-ca."
    )
    socket_folder: Path | None = Field(None, description=IGNORED)
    drain_seconds: Seconds = Field(30, description="How long requests may finish after SIGTERM.")
    log_level: LogLevel = Field("info", description="Least severe level that is logged.")

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("--tls-cert and --tls-key go together")
        if self.mutual_tls and not (self.tls_cert and self.internal_ca):
            raise ValueError("--mutual-tls needs --tls-cert, --tls-key and --internal-ca")
        return self


class CacheSettings(StoreLimits, ServiceSettings):
    grpc_port: Port = Field(50052, description="Port for gateways and workers.")
    metrics_port: Port = Field(9092, description="Port for /metrics, /healthz and /readyz.")
    redis_url: str = Field(
        "redis://127.0.0.1:6379",
        repr=False,
        description="redis://, redis+sentinel:// or redis+cluster://; rediss for TLS.",
    )
    redis_connections: Positive = Field(32, description="Most Redis commands in flight.")
    lease_seconds: float = Field(
        10, ge=5, description="How long a lease lasts when no worker renews it."
    )
    tenants: Path | None = Field(
        None, description="The tenants file, for the store's shares and TTLs. --kv-store needs it."
    )
    max_tenant_labels: Positive = Field(200, description=_TENANT_LABELS)

    @model_validator(mode="after")
    def _check_store(self) -> Self:
        if self.kv_store and not self.tenants:
            raise ValueError("--kv-store needs --tenants, for each tenant's weight and idle TTL")
        return self


class _TenantAwareSettings(ServiceSettings):
    tenants: Path = Field(description="The tenants file. Edits take effect within two seconds.")
    cache_addresses: Addresses = Field(
        "127.0.0.1:50052", description="Cache services, as HOST:PORT,... A name may stand for many."
    )
    max_tenant_labels: Positive = Field(200, description=_TENANT_LABELS)


class WorkerSettings(VllmOptions, StoreUse, ComputeOptions, ModelOptions, _TenantAwareSettings):
    model_name: str | None = Field(
        None, description="The gateways' name for the model. By default, they match on --model."
    )
    grpc_port: Port = Field(50053, description="Port for gateways.")
    metrics_port: Port = Field(9093, description="Port for /metrics, /healthz and /readyz.")
    colocated_workers: Positive = Field(
        1, description="Workers on this machine. Each takes its part of the cores and the memory."
    )

    @property
    def served_name(self) -> str:
        return self.model_name or self.model

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.vllm_url:
            refuse_native_options(dict(self))
        return self


class GatewaySettings(DatabaseOptions, OptIns, RequestOptions, ServedOptions, _TenantAwareSettings):
    grpc_port: Port = Field(50051, description="Port of the public gRPC API.")
    http_port: Port = Field(8000, description="Port of the OpenAI-compatible API.")
    metrics_port: Port = Field(9091, description="Port for /metrics, /healthz and /readyz.")
    secret: Credential = Field(
        description="Keys every block hash. The same on all gateways; a new one empties the cache."
    )
    state_dir: Folder | None = Field(
        None,
        description="A folder for the journal of usage, used with --database-url. By default "
        "~/.local/state/prefixgate, or FILE-state beside a SQLite file.",
    )
    worker_addresses: Addresses = Field(
        "127.0.0.1:50053",
        description="All models' workers, as HOST:PORT,... A name may stand for many.",
    )
    client_tls_cert: FilePath | None = Field(
        None, description="Certificate presented under --mutual-tls. By default, --tls-cert."
    )
    client_tls_key: FilePath | None = Field(None, description="Private key of --client-tls-cert.")
    index_timeout_seconds: float = Field(
        0.25, gt=0, description="How long a request waits for the index before it goes without."
    )
