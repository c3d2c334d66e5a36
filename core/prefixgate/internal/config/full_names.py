"""What the services call a tenant among themselves.

For a tenant of the file, that is its name. For one of the database it is NAME.ID, and the id is
never reused. Hashes, index keys and the store's folders all go by the full name, so a later tenant
of the same name can meet nothing of an earlier one's.
"""

import secrets

ID_PATTERN = "t[0-9a-f]{16}"


def new_id() -> str:
    """The letter keeps a spreadsheet from taking it for a number."""
    return f"t{secrets.token_hex(8)}"


def full_name(name: str, tenant_id: str) -> str:
    return f"{name}.{tenant_id}" if tenant_id else name


def name_of(tenant: str) -> str:
    return tenant.partition(".")[0]


def id_of(tenant: str) -> str:
    """Empty for a tenant of the file."""
    return tenant.partition(".")[2]
