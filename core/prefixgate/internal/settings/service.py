"""The options that the services have in common."""

from pathlib import Path
from typing import Self

from pydantic import Field, FilePath, model_validator

from prefixgate.internal.settings.fields import (
    Addresses,
    Credential,
    LogLevel,
    Options,
    Port,
    Positive,
    Seconds,
    SecretName,
    Timeout,
)

TENANT_LABELS = "Tenants with their own metric series. The rest count as _other."
TENANTS_SECRET = (
    "The Kubernetes Secret that --tenants is mounted from, as NAMESPACE/NAME. "
    "Its edits are then read from the API server, without waiting for the kubelet."
)


class ConnectionOptions(Options):
    """Limits on a port's connections. They apply before a caller has shown a key."""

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


class ServiceSettings(ConnectionOptions):
    """The options that every service takes: its ports, TLS and logging."""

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
    drain_seconds: Seconds = Field(30, description="How long requests may finish after SIGTERM.")
    log_level: LogLevel = Field("info", description="Least severe level that is logged.")

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("--tls-cert and --tls-key go together")
        if self.mutual_tls and not (self.tls_cert and self.internal_ca):
            raise ValueError("--mutual-tls needs --tls-cert, --tls-key and --internal-ca")
        return self


class TenantAwareSettings(ServiceSettings):
    """The options that gateways and workers share: the tenants file and the cache services."""

    tenants: Path = Field(description="The tenants file. Edits take effect within two seconds.")
    tenants_secret: SecretName | None = Field(None, description=TENANTS_SECRET)
    cache_addresses: Addresses = Field(
        "127.0.0.1:50052",
        description="Cache services, as HOST:PORT,... A name may have many addresses.",
    )
    max_tenant_labels: Positive = Field(200, description=TENANT_LABELS)
