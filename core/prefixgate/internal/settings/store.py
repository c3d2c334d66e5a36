"""The options of the KV store."""

from typing import Self

from pydantic import Field, model_validator

from prefixgate.internal.config.storage import Size, StoreLocation
from prefixgate.internal.settings.fields import Options, Seconds


class StoreOptions(Options):
    """Where the KV store is. Workers and cache services both take these."""

    kv_store: StoreLocation | None = Field(
        None,
        description="Where KV outlives the workers: a folder, or s3://BUCKET/PREFIX. "
        "The same for all workers and cache services. Through vLLM, it needs the plug-in.",
    )
    kv_store_ignore_version_ids: bool = Field(
        False,
        description="Accepts a bucket whose server gives version ids, but keeps no old versions.",
    )


class StoreLimitOptions(StoreOptions):
    """The limits that the cache service enforces on the store."""

    kv_store_bytes: Size = Field(
        "20GiB", validate_default=True, description="The store's size limit."
    )
    kv_store_protection_seconds: Seconds = Field(
        86_400, description="How long a tenant's share of the store protects what is not used."
    )

    @model_validator(mode="after")
    def _check_limit(self) -> Self:
        if self.kv_store and self.kv_store_bytes < 1 << 10:
            raise ValueError("--kv-store-bytes must be at least 1KiB; give it a unit, as in 20GiB")
        return self


class WorkerStoreOptions(StoreOptions):
    """How a worker reads and writes the store."""

    kv_store_buffer_bytes: Size = Field(
        "1GiB",
        validate_default=True,
        description="A worker's memory for reads and writes of the store that are in flight.",
    )
    kv_store_wait_seconds: Seconds = Field(
        0.05,
        description="A worker loads from the store if that takes at most this much longer "
        "than computing.",
    )
