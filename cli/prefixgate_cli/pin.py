"""`prefixgate pin-revisions`: records the commit that each hub model's branch is at, once.

The Helm chart runs it before each change, and gives its pods the recorded commits.
"""

import contextlib
import http.client
import json
import os
import ssl
from http import HTTPStatus
from typing import Annotated, Any

from pydantic import Field, StringConstraints

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.settings.fields import Options
from prefixgate_cli.common.output import printable

_TIMEOUT_SECONDS = 30
_REMEDY = "A revision that is a whole commit hash needs no pin."

Pin = Annotated[str, StringConstraints(pattern=r"^[\w.-]+=[^@]+@.+$")]


class PinOptions(Options):
    config_map: str = Field(
        pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$", description="Where to record, as NAMESPACE/NAME."
    )
    pin: tuple[Pin, ...] = Field(
        (), description="KEY=MODEL@REVISION: a branch or tag to record under KEY. May be repeated."
    )


def pin_revisions(options: PinOptions) -> None:
    """Record hub models' commits in a ConfigMap, from a Kubernetes pod. Recorded keys stay."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        print("HF_HUB_OFFLINE is set, so no branch can move.")
        return
    config_map = _ConfigMap(options.config_map)
    recorded = config_map.read()
    commits = dict(recorded)
    for pin in options.pin:
        key, _, source = pin.partition("=")
        if key not in commits:
            commits[key] = _commit_of(*source.split("@", 1))
        print(printable(f"{source} is pinned to {commits[key]}."))
    if commits != recorded:
        config_map.write(commits)


def _commit_of(model: str, revision: str) -> str:
    from huggingface_hub import HfApi

    try:
        commit = HfApi().model_info(model, revision=revision, timeout=_TIMEOUT_SECONDS).sha
    except Exception as error:  # The hub's errors have no common base.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    else:
        if commit:
            return commit
        reason = "its answer has none"
    raise ConfigError(f"the hub gave no commit for {model}@{revision}: {reason}\n{_REMEDY}")


class _ConfigMap:
    """One ConfigMap, as the pod's service account reaches it. Methods raise ConfigError."""

    def __init__(self, name: str) -> None:
        self._namespace, self._name = name.split("/")

    def read(self) -> dict[str, str]:
        """Returns the data, which is empty if the ConfigMap does not exist."""
        return dict(self._call("GET").get("data") or {})

    def write(self, data: dict[str, str]) -> None:
        # An apply names what it creates, so a role can allow it for this ConfigMap alone.
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": self._name}}
        self._call("PATCH", "?fieldManager=prefixgate&force=true", body | {"data": data})

    def _call(self, method: str, query: str = "", body: object = None) -> dict[str, Any]:
        from prefixgate.internal.runtime.kubernetes import ACCOUNT_FOLDER

        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
        if not (host and port):
            raise ConfigError("this command runs in a Kubernetes pod, and found no API server")
        path = f"/api/v1/namespaces/{self._namespace}/configmaps/{self._name}{query}"
        try:
            headers = {
                "Authorization": f"Bearer {(ACCOUNT_FOLDER / 'token').read_text().strip()}",
                "Content-Type": "application/apply-patch+yaml",
            }
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.load_verify_locations(ACCOUNT_FOLDER / "ca.crt")
            # Not through HTTPS_PROXY, which is for the hub.
            api = http.client.HTTPSConnection(
                host, int(port), timeout=_TIMEOUT_SECONDS, context=tls
            )
            with contextlib.closing(api):
                api.request(method, path, None if body is None else json.dumps(body), headers)
                reply = api.getresponse()
                if reply.status == HTTPStatus.NOT_FOUND and method == "GET":
                    return {}
                if reply.status in (HTTPStatus.OK, HTTPStatus.CREATED):
                    return dict(json.load(reply))
                reason = f"status {reply.status} {reply.reason}"
        except (OSError, http.client.HTTPException) as error:
            reason = str(error)
        raise ConfigError(f"cannot use the ConfigMap {self._name}: {reason}\n{_REMEDY}")
