"""The `prefixgate` command. Each command imports its service only when it runs."""

import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its lines are not JSON; we report what failed.

import typer

from prefixgate import Error
from prefixgate.internal.config.errors import ConfigError
from prefixgate_cli import check, pin, services
from prefixgate_cli.audit import command as audit
from prefixgate_cli.common.options import command
from prefixgate_cli.common.output import ERROR_PREFIX, printable, stderr
from prefixgate_cli.explain import command as explain
from prefixgate_cli.local import demo, up
from prefixgate_cli.remote import generate, smoke, status, usage
from prefixgate_cli.replay import command as replay
from prefixgate_cli.tenants import command as tenant


def _group(text: str) -> typer.Typer:
    return typer.Typer(
        help=text,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,  # It can print local variables, which hold keys.
    )


app = _group("A multi-tenant prefix-caching gateway for LLM inference.")
app.command("demo")(command(demo.demo, "gateway", "cache-service", "worker"))
app.command("up")(command(up.up, "gateway", "cache-service"))
app.command("generate")(command(generate.generate))
app.command("smoke-test")(command(smoke.smoke_test))
app.command("status")(command(status.status))
app.command("usage")(command(usage.usage))
app.command("audit")(command(audit.audit))
app.command("replay")(command(replay.replay, "cache-service"))
app.command("explain")(command(explain.explain, "gateway"))
app.command("gateway")(command(services.gateway, "gateway"))
app.command("cache-service")(command(services.cache_service, "cache-service"))
app.command("worker")(command(services.worker, services.worker_extra))
app.command("pin-revisions")(command(pin.pin_revisions, "gateway"))

checks = _group("Check a service's options and files, without starting it.")
checks.command("gateway")(command(check.gateway, "gateway"))
checks.command("cache-service")(command(check.cache_service, "cache-service"))
checks.command("worker")(command(check.worker))
checks.command("cluster-domain")(command(check.cluster_domain))
app.add_typer(checks, name="check")

tenants = _group("Manage tenants, in a tenants file or through a gateway.")
tenants.command("add")(command(tenant.add))
tenants.command("list")(command(tenant.list_))
tenants.command("show")(command(tenant.show))
tenants.command("set")(command(tenant.set_))
tenants.command("suspend")(command(tenant.suspend))
tenants.command("resume")(command(tenant.resume))
tenants.command("rotate")(command(tenant.rotate))
tenants.command("revoke")(command(tenant.revoke))
tenants.command("remove")(command(tenant.remove))
app.add_typer(tenants, name="tenant")

admin_keys = _group("Edit the admin keys in a tenants file.")
admin_keys.command("add")(command(tenant.add_admin_key))
admin_keys.command("remove")(command(tenant.remove_admin_key))
app.add_typer(admin_keys, name="admin-key")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"prefixgate {version('prefixgate')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
    try:
        app(prog_name="prefixgate")
    except (ConfigError, Error) as error:
        stderr.print(ERROR_PREFIX + "\n".join(map(printable, str(error).splitlines())))
        sys.exit(1)
