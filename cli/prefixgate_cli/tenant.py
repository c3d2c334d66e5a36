"""`prefixgate tenant` and `prefixgate admin-key`. A new key goes to stdout, alone."""

import json
import secrets
from collections.abc import Iterable

import grpc

from prefixgate import Error, Tenant
from prefixgate.internal.config import tenants as file
from prefixgate.internal.config.errors import ConfigError
from prefixgate_cli import tenants_editor as editor
from prefixgate_cli.output import minute, print_table, printable, stderr
from prefixgate_cli.tenant_options import (
    AddOptions,
    AdminKeyOptions,
    FileOptions,
    PlaceOptions,
    QuotaOptions,
    RevokeOptions,
    RotateOptions,
    TenantOptions,
)


def add(options: AddOptions) -> None:
    """Add a tenant and print its API key. Creates the file if need be."""
    if options.tenants:
        print(editor.add_tenant(options.tenants, options.name, options.quotas()))
        return
    with options.admin() as admin:
        try:
            # Never a retry, or a slip would hand out a key of another customer's.
            admin.create_tenant(options.name, request_id=secrets.token_hex(16), **options.quotas())
        except Error as error:
            if error.code == grpc.StatusCode.ALREADY_EXISTS:
                problem = f"there is already a tenant {options.name}; `rotate` gives it a new key"
                raise ConfigError(problem) from None
            raise
        print(admin.create_key(options.name, expires_at=options.expires).secret)


def set_(options: QuotaOptions) -> None:
    """Change a tenant's quotas. Those that are not given stay."""
    if not (quotas := options.quotas()):
        raise ConfigError("give at least one quota, such as --weight")
    if options.tenants:
        editor.set_quotas(options.tenants, options.name, quotas)
    else:
        with options.admin() as admin:
            admin.update_tenant(options.name, **quotas)


def suspend(options: TenantOptions) -> None:
    """Refuse a tenant's keys for now. Its cache is kept. Needs --address."""
    _set_suspended(options, True)


def resume(options: TenantOptions) -> None:
    """End a tenant's suspension. Needs --address."""
    _set_suspended(options, False)


def rotate(options: RotateOptions) -> None:
    """Replace a tenant's keys with a new one, and print it. Its cache is kept."""
    if options.tenants:
        print(editor.rotate_key(options.tenants, options.name, keep_old=options.keep_old))
    else:
        with options.admin() as admin:
            old = [] if options.keep_old else admin.get_tenant(options.name).keys
            print(admin.create_key(options.name, expires_at=options.expires).secret)
            for key in old:
                admin.revoke_key(options.name, key.id)
    if not options.keep_old:
        stderr.print(f"The old keys of {options.name} no longer work.")


def revoke(options: RevokeOptions) -> None:
    """Remove one of a tenant's keys."""
    if options.tenants:
        editor.revoke_key(options.tenants, options.name, options.key_id)
    else:
        with options.admin() as admin:
            admin.revoke_key(options.name, options.key_id)


def remove(options: TenantOptions) -> None:
    """Remove a tenant. Running workers purge its cache."""
    if options.tenants:
        editor.remove_tenant(options.tenants, options.name)
        return
    with options.admin() as admin:
        deletion = admin.delete_tenant(options.name)
    if not deletion.erased:
        problem = f"warning: {options.name} is deleted, and its erasure goes on: {deletion.problem}"
        stderr.print(printable(problem))


def list_(options: PlaceOptions) -> None:
    """List the tenants with their key ids and quotas. A file is checked too."""
    if not options.tenants:
        with options.admin() as admin:
            _print_tenants((each.name, each) for each in admin.list_tenants())
        return
    content = file.TenantsFile(options.tenants).current
    _print_tenants(content.tenants.items())
    if content.admin_keys:
        print_table(["admin key"], [[key.id] for key in content.admin_keys])
    if content.public_prefixes:
        print_table(["public prefix"], [[prefix.name] for prefix in content.public_prefixes])


def show(options: TenantOptions) -> None:
    """Show one tenant. With --address, also its keys' expiry and who changed what."""
    if options.tenants:
        found = file.TenantsFile(options.tenants).current.tenants.get(options.name)
        if not found:
            raise ConfigError(f"{options.tenants} has no tenant {options.name}")
        _print_tenants([(options.name, found)])
        return
    with options.admin() as admin:
        tenant, changes = admin.get_tenant(options.name), admin.changes(options.name)
    _print_tenants([(tenant.name, tenant)])
    if tenant.id:
        keys = [(key.id, minute(key.created_at), minute(key.expires_at)) for key in tenant.keys]
        print_table(("key", "created (UTC)", "expires (UTC)"), keys)
        print_table(
            ("time (UTC)", "admin key", "change", "details"),
            [(minute(c.time), c.admin_key_id, c.action, json.dumps(c.details)) for c in changes],
        )


def add_admin_key(options: FileOptions) -> None:
    """Add an admin key and print it. Creates the file if need be."""
    print(editor.add_admin_key(options.tenants))


def remove_admin_key(options: AdminKeyOptions) -> None:
    """Remove an admin key."""
    editor.remove_admin_key(options.tenants, options.key_id)


def _set_suspended(options: TenantOptions, suspended: bool) -> None:
    if options.tenants:
        raise ConfigError("a tenant of the file cannot be suspended; this needs --address alone")
    with options.admin() as admin:
        admin.update_tenant(options.name, suspended=suspended)


def _print_tenants(tenants: Iterable[tuple[str, Tenant | file.Tenant]]) -> None:
    header = ["tenant", "keys", "weight", "reserved", "ceiling", "idle TTL", "concurrent"]
    header, rows = [*header, "tokens/min"], []
    for name, tenant in tenants:
        row = [
            name,
            " ".join(key.id for key in tenant.keys),
            f"{tenant.weight:g}",
            tenant.reserved_tokens_per_worker,
            tenant.max_cached_tokens_per_worker,
            tenant.idle_ttl_seconds and f"{tenant.idle_ttl_seconds:g} s",
            tenant.max_concurrent_requests_per_gateway,
            tenant.tokens_per_minute_per_gateway,
        ]
        if isinstance(tenant, Tenant):
            row += [tenant.id or "(file)", "suspended" if tenant.suspended else "active"]
        rows.append(["-" if cell is None else cell for cell in row])
    print_table([*header, "id", "state"][: len(rows[0] if rows else header)], rows)
