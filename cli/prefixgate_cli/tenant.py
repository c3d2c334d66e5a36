"""`prefixgate tenant` and `prefixgate admin-key`. A new key goes to stdout, alone."""

import re
from pathlib import Path

from pydantic import Field, field_validator

from prefixgate.internal.config.settings import Options
from prefixgate.internal.config.tenants import NAME_PATTERN, NAME_RULE, TenantsFile
from prefixgate_cli import tenants_editor as editor
from prefixgate_cli.options import argument
from prefixgate_cli.output import print_table, stderr


class FileOptions(Options):
    tenants: Path = Field(description="The tenants file.")


class TenantOptions(FileOptions):
    name: str = argument("The tenant's name.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(NAME_RULE)
        return name


class RotateOptions(TenantOptions):
    keep_old: bool = Field(False, description="Keep the old keys working, until you revoke them.")


class KeyOptions(FileOptions):
    key_id: str = argument("As `tenant list` shows it.")


class RevokeOptions(KeyOptions, TenantOptions):
    pass


def add(options: TenantOptions) -> None:
    """Add a tenant and print its API key. Creates the file if need be."""
    print(editor.add_tenant(options.tenants, options.name))


def rotate(options: RotateOptions) -> None:
    """Replace a tenant's keys with a new one, and print it. Its cache is kept."""
    print(editor.rotate_key(options.tenants, options.name, keep_old=options.keep_old))
    if not options.keep_old:
        stderr.print(f"The old keys of {options.name} no longer work.")


def revoke(options: RevokeOptions) -> None:
    """Remove one of a tenant's keys."""
    editor.revoke_key(options.tenants, options.name, options.key_id)


def remove(options: TenantOptions) -> None:
    """Remove a tenant. Running workers purge its cache."""
    editor.remove_tenant(options.tenants, options.name)


def add_admin_key(options: FileOptions) -> None:
    """Add an admin key and print it. Creates the file if need be."""
    print(editor.add_admin_key(options.tenants))


def remove_admin_key(options: KeyOptions) -> None:
    """Remove an admin key."""
    editor.remove_admin_key(options.tenants, options.key_id)


def list_(options: FileOptions) -> None:
    """Check the file, and list its tenants with their key ids and quotas."""
    file = TenantsFile(options.tenants).current
    rows = [
        (
            name,
            " ".join(key.id for key in tenant.keys),
            f"{tenant.weight:g}",
            tenant.reserved_tokens_per_worker,
            tenant.max_cached_tokens_per_worker,
            tenant.idle_ttl_seconds and f"{tenant.idle_ttl_seconds:g} s",
            tenant.max_concurrent_requests_per_gateway,
            tenant.tokens_per_minute_per_gateway,
        )
        for name, tenant in file.tenants.items()
    ]
    print_table(
        ("tenant", "keys", "weight", "reserved", "ceiling", "idle TTL", "concurrent", "tokens/min"),
        [["-" if cell is None else cell for cell in row] for row in rows],
    )
    if file.admin_keys:
        print_table(["admin key"], [[key.id] for key in file.admin_keys])
    if file.public_prefixes:
        print_table(["public prefix"], [[prefix.name] for prefix in file.public_prefixes])
