"""The options of the commands that call a running gateway."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, FilePath, StringConstraints

from prefixgate import AdminClient, Client
from prefixgate.internal.client.wire import DEFAULT_ADDRESS
from prefixgate.internal.settings.fields import Options
from prefixgate_cli.common.options import with_variable


def _moment(given: str) -> datetime:
    try:
        moment = datetime.fromisoformat(given.strip())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError("must be like 2026-12-01, or 2026-12-01T09:00+01:00") from None


Moment = Annotated[datetime, BeforeValidator(_moment)]
ApiKey = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[!-~]+$")]


class RemoteOptions(Options):
    address: str = Field(DEFAULT_ADDRESS, description="The gateway's gRPC address.")
    api_key: ApiKey = Field(repr=False, description="The key to call with.")
    tls: bool = Field(False, description="Use TLS, trusting the usual roots.")
    ca_file: FilePath | None = Field(None, description="Use TLS, trusting these PEM roots.")
    tls_server_name: str | None = Field(
        None, description="Use TLS, expecting this name in the certificate and not the address's."
    )

    def client(self, api_key: str | None = None) -> Client:
        return Client(self.address, api_key or self.api_key, **self._tls())

    def admin(self) -> AdminClient:
        return AdminClient(self.address, self.api_key, **self._tls())

    def _tls(self) -> dict[str, Any]:
        return self.model_dump(include={"tls", "ca_file", "tls_server_name"})


class RemoteModelOptions(RemoteOptions):
    # PREFIXGATE_MODEL is a checkpoint, which is not always the name that it is served under.
    model: str | None = with_variable(
        "PREFIXGATE_REQUEST_MODEL", "A served model's name or alias. By default, the first."
    )
