"""`prefixgate check`: finds the mistakes with which a service would not start.

A check reads the service's options and the files that they name. It opens no connection and loads
no model, so it can run before anything else exists. The Helm chart runs it before each change.
"""

import os
from collections.abc import Collection
from pathlib import Path

from pydantic import Field

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.tenants import TenantsFile
from prefixgate.internal.rpc.channels import Dialer, read_identity
from prefixgate.internal.settings.cache_service import CacheSettings
from prefixgate.internal.settings.fields import Options
from prefixgate.internal.settings.gateway import GatewaySettings
from prefixgate.internal.settings.service import ServiceSettings
from prefixgate.internal.settings.worker import NATIVE_ONLY, WorkerSettings
from prefixgate_cli.common.options import argument, variable
from prefixgate_cli.common.output import printable, stderr

RESOLVER_FILE = Path("/etc/resolv.conf")


class Strictness(Options):
    strict: bool = Field(
        False,
        description="Fails on a variable that the service would ignore.",
    )


class GatewayCheck(Strictness, GatewaySettings):
    pass


class CacheCheck(Strictness, CacheSettings):
    pass


class WorkerCheck(Strictness, WorkerSettings):
    pass


class ClusterDomainCheck(Options):
    domain: str = argument("The domain that the services' addresses end in, as in cluster.local.")


def gateway(options: GatewayCheck) -> None:
    """Check a gateway's options, tenants file, certificates and chat templates."""
    from prefixgate_gateway.model.chat_template import check_template_file
    from prefixgate_gateway.tenants.catalog import Catalog

    _report_unused_variables(options, "a gateway")
    file = TenantsFile(options.tenants).current
    catalog = Catalog(file, options.served(), has_database=bool(options.database_url))
    if catalog.warning:
        stderr.print("warning:", printable(catalog.warning))
    _check_tls(options, options.client_tls_cert, options.client_tls_key)
    for model in options.served():
        if model.chat_template:
            check_template_file(model.chat_template)
    if options.database_url:
        from prefixgate_gateway.database.engines import target_of

        target_of(options.database_url)
    print("The gateway's options are valid.")


def cache_service(options: CacheCheck) -> None:
    """Check a cache service's options, tenants file and certificates."""
    from prefixgate_cache.connection import connect

    _report_unused_variables(options, "a cache service")
    if options.kv_store and options.tenants:
        TenantsFile(options.tenants)
    _check_tls(options)
    connect(options.redis_url, options.redis_connections)  # It only parses the URL.
    print("The cache service's options are valid.")


def worker(options: WorkerCheck) -> None:
    """Check a worker's options, tenants file and certificates. Needs neither torch nor a GPU."""
    if options.vllm_url:
        _report_unused_variables(options, "a worker that serves through vLLM", unused=NATIVE_ONLY)
    else:
        _report_unused_variables(options, "a worker")
    TenantsFile(options.tenants)
    _check_tls(options)
    print("The worker's options are valid.")


def cluster_domain(options: ClusterDomainCheck) -> None:
    """Check, in a Kubernetes pod, that DOMAIN is the cluster's DNS domain."""
    domains = _searched_cluster_domains()
    if not domains:
        print(f"{RESOLVER_FILE} names no cluster, so the domain is not checked.")
    elif options.domain.lower().removesuffix(".") in domains:
        print("The cluster's domain is right.")
    else:
        raise ConfigError(
            f"this cluster's DNS domain is {domains[0]}, and not {options.domain}. "
            f"With the Helm chart, set dns.clusterDomain={domains[0]}"
        )


def _searched_cluster_domains() -> list[str]:
    """Returns each DOMAIN whose svc.DOMAIN the resolver searches, as a kubelet has it do."""
    lines = RESOLVER_FILE.read_text().lower().splitlines() if RESOLVER_FILE.is_file() else []
    names = [name for line in lines if line.startswith("search") for name in line.split()[1:]]
    # The first is NAMESPACE.svc.DOMAIN, and a namespace may be called svc.
    return [n.removeprefix("svc.").removesuffix(".") for n in names[1:] if n.startswith("svc.")]


def _report_unused_variables(
    options: Strictness, service: str, unused: Collection[str] = ()
) -> None:
    """Warns of the variables that the service would ignore, or with --strict raises ConfigError."""
    used = {variable(name) for name in type(options).model_fields if name not in unused}
    names = sorted(n for n in os.environ if n.startswith("PREFIXGATE_") and n not in used)
    if names:
        problem = f"{service} has no use for {', '.join(names)}"
        if options.strict:
            raise ConfigError(problem)
        stderr.print("warning:", printable(problem))


def _check_tls(
    options: ServiceSettings, client_cert: Path | None = None, client_key: Path | None = None
) -> None:
    """Reads the certificates with which the service would listen, and call the other services."""
    if options.tls_cert:
        read_identity(options.tls_cert, options.tls_key)
    Dialer(options, client_cert, client_key)
