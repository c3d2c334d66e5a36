"""`prefixgate tenant` and `prefixgate admin-key`. A new key goes to stdout, alone."""

from pathlib import Path

import grpc

from prefixgate import Error, Key
from prefixgate.internal.config import tenants as file
from prefixgate.internal.config.errors import ConfigError
from prefixgate_cli.common.output import print_table, printable, stderr
from prefixgate_cli.tenants import editor, tables
from prefixgate_cli.tenants.options import (
    AddOptions,
    AdminKeyOptions,
    FileOptions,
    FileOrGatewayOptions,
    QuotaOptions,
    RemoveOptions,
    RevokeOptions,
    RotateOptions,
    TenantOptions,
)
from prefixgate_cli.tenants.quota_flags import inherited_quotas, tenant_quotas
from prefixgate_cli.tenants.rotation import plan_rotation


def add(options: AddOptions) -> None:
    """Add a tenant and print its API key. Creates the file if need be."""
    plan, quotas = options.plan_name(), tenant_quotas(options)
    if options.tenants:
        print(editor.add_tenant(options.tenants, options.name, quotas, plan=plan))
        return
    with options.admin() as admin:
        try:
            tenant = admin.create_tenant(options.name, plan=plan, **quotas)
        except Error as error:
            if error.code == grpc.StatusCode.ALREADY_EXISTS:
                problem = f"there is already a tenant {options.name}; `rotate` gives it a new key"
                raise ConfigError(problem) from None
            raise
        print(admin.create_key(tenant.name, tenant_id=tenant.id, expires_at=options.expires).secret)


def set_(options: QuotaOptions) -> None:
    """Change a tenant's plan or quotas. What is not given stays."""
    quotas, inherit = tenant_quotas(options), inherited_quotas(options)
    if not (quotas or inherit or options.plan):
        raise ConfigError("give at least one quota, such as --weight, or give --plan")
    plan = options.plan_name() if options.plan else ...
    if options.tenants:
        editor.set_quotas(options.tenants, options.name, quotas, plan=plan, inherit=inherit)
    else:
        with options.admin() as admin:
            admin.update_tenant(options.name, plan=plan, inherit=inherit, **quotas)


def suspend(options: TenantOptions) -> None:
    """Refuse a tenant's keys for now. Its cache is kept. Needs --address."""
    _set_suspended(options, True)


def resume(options: TenantOptions) -> None:
    """End a tenant's suspension. Needs --address."""
    _set_suspended(options, False)


def rotate(options: RotateOptions) -> None:
    """Replace a tenant's keys with a new one, and print it. Its cache is kept.

    The new key has the label and the quotas of the old keys, except for those that you give.
    """
    new = _rotate_in_file(options.tenants, options) if options.tenants else _rotate_by_api(options)
    if terms := tables.terms_of(new):
        stderr.print(printable(f"The new key, {new.id}, has {terms}"))
    if new.monthly_budget is not None:
        stderr.print(f"Its budget counts only what is spent this month under the id {new.id}.")
    if options.key_id and not options.keep_old:
        stderr.print(printable(f"The key {options.key_id} of {options.name} no longer works."))
    elif not options.keep_old:
        stderr.print(f"The old keys of {options.name} no longer work.")


def revoke(options: RevokeOptions) -> None:
    """Remove one of a tenant's keys."""
    if options.tenants:
        editor.revoke_key(options.tenants, options.name, options.key_id)
    else:
        with options.admin() as admin:
            admin.revoke_key(options.name, options.key_id)


def remove(options: RemoveOptions) -> None:
    """Remove a tenant and erase its cache. With --address, fails if the erasure is incomplete."""
    if options.tenants:
        editor.remove_tenant(options.tenants, options.name, options.tenant_id)
        return
    with options.admin() as admin:
        deletion = admin.delete_tenant(options.name, tenant_id=options.tenant_id)
    if not deletion.erased:
        raise ConfigError(
            f"{options.name} is deleted, but its cache is not erased yet: {deletion.problem}\n"
            "The gateways keep trying, and `prefixgate status` lists it until they succeed."
        )


def list_(options: FileOrGatewayOptions) -> None:
    """List the tenants with their plans, spending, quotas and keys. A file is checked too."""
    if not options.tenants:
        with options.admin() as admin:
            tables.print_tenants(admin.list_tenants())
        return
    content = file.TenantsFile(options.tenants).current
    tables.print_tenants([tables.describe(content, name) for name in content.tenants])
    if content.admin_keys:
        print_table(["admin key"], [[key.id] for key in content.admin_keys])
    if content.public_prefixes:
        print_table(["public prefix"], [[prefix.name] for prefix in content.public_prefixes])


def show(options: TenantOptions) -> None:
    """Show a tenant's quotas and keys. With --address, also its spending and who changed what."""
    if options.tenants:
        content = file.TenantsFile(options.tenants).current
        if options.name not in content.tenants:
            raise ConfigError(f"{options.tenants} has no tenant {options.name}")
        tables.print_tenant(tables.describe(content, options.name))
    else:
        with options.admin() as admin:
            tables.print_tenant(admin.get_tenant(options.name), admin.changes(options.name))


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


def _rotate_in_file(path: Path, options: RotateOptions) -> file.TenantKey:
    """Prints the new key's secret, and returns the key."""
    name, terms = options.name, options.key_terms()
    secret = editor.rotate_key(
        path, name, keep_old=options.keep_old, key_id=options.key_id, terms=terms
    )
    print(secret)
    keys = file.TenantsFile(path).current.tenants[name].keys
    return {key.sha256: key for key in keys}[file.key_digest(secret)]


def _rotate_by_api(options: RotateOptions) -> Key:
    """Prints the new key's secret before it revokes any key, and returns the new key."""
    terms = options.key_terms()
    with options.admin() as admin:
        tenant = admin.get_tenant(options.name)
        rotation, tenant_id = plan_rotation(tenant.keys, options.key_id, terms), tenant.id or None
        new = admin.create_key(
            tenant.name, tenant_id=tenant_id, expires_at=options.expires, **rotation.terms
        )
        print(new.secret)
        for key_id in [] if options.keep_old else rotation.old_ids:
            admin.revoke_key(tenant.name, key_id, tenant_id=tenant_id)
    return new
