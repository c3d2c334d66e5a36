"""The cache service's options."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from prefixgate.internal.settings.fields import Port, Positive, SecretName
from prefixgate.internal.settings.service import TENANT_LABELS, TENANTS_SECRET, ServiceSettings
from prefixgate.internal.settings.store import StoreLimitOptions


class CacheSettings(StoreLimitOptions, ServiceSettings):
    """Every option of `prefixgate cache-service`."""

    grpc_port: Port = Field(50052, description="Port for gateways and workers.")
    metrics_port: Port = Field(9092, description="Port for /metrics, /healthz and /readyz.")
    redis_url: str = Field(
        "redis://127.0.0.1:6379",
        repr=False,
        description="redis://, redis+sentinel:// or redis+cluster://; rediss for TLS.",
    )
    redis_connections: Positive = Field(32, description="Most round trips to Redis in flight.")
    lease_seconds: float = Field(
        10, ge=5, description="How long a lease lasts when no worker renews it."
    )
    tenants: Path | None = Field(
        None, description="The tenants file, for the store's shares and TTLs. --kv-store needs it."
    )
    tenants_secret: SecretName | None = Field(None, description=TENANTS_SECRET)
    max_tenant_labels: Positive = Field(200, description=TENANT_LABELS)

    @model_validator(mode="after")
    def _check_store(self) -> Self:
        if self.kv_store and not self.tenants:
            raise ValueError("--kv-store needs --tenants, for each tenant's weight and idle TTL")
        return self
