"""A worker's options."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from prefixgate.internal.config.models import DEFAULT_BLOCK_SIZE, BlockSize
from prefixgate.internal.config.per_model import flag_of
from prefixgate.internal.config.storage import Size
from prefixgate.internal.config.vllm import ApiKey, EventsEndpoint, ServerUrl
from prefixgate.internal.settings.fields import (
    DEFAULT_MODEL,
    INTERNAL,
    Options,
    Port,
    Positive,
    Seconds,
    as_values,
)
from prefixgate.internal.settings.service import TenantAwareSettings
from prefixgate.internal.settings.store import WorkerStoreOptions


def _only_model(given: str) -> str:
    """Returns the one model in `given`. PREFIXGATE_MODEL may list several, for a gateway."""
    if len(models := as_values(given)) != 1:
        raise ValueError(f"this command takes one model, not {len(models)}")
    return models[0]


class ModelOptions(Options):
    """The one model that a worker serves."""

    model: Annotated[str, AfterValidator(_only_model)] = Field(
        DEFAULT_MODEL, description="Hugging Face model id, or a checkpoint folder."
    )
    revision: str | None = Field(None, description="Branch, tag or commit of a hub model.")
    block_size: BlockSize = Field(DEFAULT_BLOCK_SIZE, description="Tokens per cache block.")


class DeviceOptions(Options):
    """A worker's device, precision and pool size. `up` can set these for each model."""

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
        "By default 7 where answers are identical, and otherwise 0. Recurrent layers turn it off.",
    )
    decoder: Literal["auto", "native", "transformers"] = Field(
        "auto", description="Whose code runs the model. auto prefers the native decoder."
    )
    kv_blocks: Positive | None = Field(
        None, description="Blocks on each worker's device. By default, sized from free memory."
    )
    kv_host_bytes: Size | None = Field(
        None, description="Host memory that extends each worker's pool, such as 20GiB."
    )


class SharedComputeOptions(Options):
    """A worker's batching and scheduling. `up` gives all its workers the same values."""

    kv_memory_fraction: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Part of free memory for the pool, without --kv-blocks. "
        "The pool always leaves room for a full step. By default it takes the rest of a GPU, or of "
        "the worker's own memory limit. On a CPU with no such limit, the default is 0.25.",
    )
    exact: bool = Field(
        False,
        description="Demands answers that are identical to the last bit. On CUDA it picks slower "
        "kernels. A worker that cannot give them does not start.",
    )
    threads: Positive | None = Field(
        None,
        description="CPU threads for the model. By default, the physical cores that it may use.",
    )
    step_tokens: Positive | None = Field(
        None,
        description="Tokens that a step aims at. Every decoding request gets one, and prompts at "
        "least a quarter of this, so many decodes can exceed it. "
        "By default, chosen for the device. With the plug-in in vLLM, it lowers a step's tokens "
        "below vLLM's --max-num-batched-tokens. With a stock vLLM, it is the prompt tokens that "
        "may wait there.",
    )
    max_running_requests: Positive = Field(
        64,
        description="Most requests in one batch. With the plug-in in vLLM it is not used, and "
        "vLLM's --max-num-seqs decides.",
    )
    max_waiting_requests: Positive = Field(256, description="Most waiting requests of one tenant.")
    protection_seconds: Seconds = Field(
        300,
        description="How long a tenant's share protects a block that is not used. "
        "Through vLLM, it needs the plug-in.",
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


# The options that only the native engine reads. vLLM has flags of its own for these.
NATIVE_ONLY = (
    *DeviceOptions.model_fields,
    *("kv_memory_fraction", "exact", "threads", "scheduling", "model_free"),
)
# The options that a worker refuses once it finds that its vLLM lacks the plug-in.
NEED_THE_PLUGIN = ("kv_store", "protection_seconds")


def refuse_native_options(values: Mapping[str, object]) -> None:
    """Raises ValueError if any option that only the native engine reads has been changed."""
    fields = WorkerSettings.model_fields
    given = [
        name for name in NATIVE_ONLY if name in values and values[name] != fields[name].default
    ]
    if given:
        flags = ", ".join(map(flag_of, given))
        raise ValueError(f"{flags} cannot be used with --vllm-url, where vLLM runs the model")


class VllmKeyOptions(Options):
    """The API key of the vLLM servers. `up` takes one key for all of them."""

    vllm_api_key: ApiKey | None = Field(
        None, repr=False, description="The key that vLLM was given as its --api-key, if any."
    )


class VllmOptions(VllmKeyOptions):
    """The vLLM server that a worker serves through, in place of loading the model."""

    vllm_url: ServerUrl | None = Field(
        None,
        description="A vLLM server to serve through, with the plug-in or stock. "
        "The worker then loads no weights.",
    )
    vllm_events: EventsEndpoint | None = Field(
        None,
        description="The endpoint in a stock vLLM's --kv-events-config. Routing then follows its "
        "cache. With the plug-in in vLLM, it is ignored.",
    )

    @model_validator(mode="after")
    def _check_events(self) -> Self:
        if self.vllm_events and not self.vllm_url:
            raise ValueError("--vllm-events needs --vllm-url")
        return self


class WorkerSettings(
    VllmOptions, WorkerStoreOptions, ComputeOptions, ModelOptions, TenantAwareSettings
):
    """Every option of `prefixgate worker`."""

    model_name: str | None = Field(
        None, description="The gateways' name for the model. By default, they match on --model."
    )
    grpc_port: Port = Field(50053, description="Port for gateways.")
    metrics_port: Port = Field(9093, description="Port for /metrics, /healthz and /readyz.")
    colocated_workers: Positive = Field(
        1, description="Workers on this machine. Each takes its part of the cores and the memory."
    )
    colocated_devices: str | None = Field(
        None, description=f"{INTERNAL} In place of that count, each worker's --device, with commas."
    )

    def colocated(self) -> list[str]:
        """Returns the device of each worker on this machine. By default, all have this one's."""
        if self.colocated_devices:
            return self.colocated_devices.split(",")
        return [self.device] * self.colocated_workers

    @property
    def served_name(self) -> str:
        return self.model_name or self.model

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.vllm_url:
            refuse_native_options(dict(self))
        return self
