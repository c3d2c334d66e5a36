"""The prefixgate client.

The names below and the stubs in `prefixgate.v1` are public. Everything else is internal.
"""

from prefixgate.admin_client import AdminClient
from prefixgate.admin_results import Deletion, Key, NewKey, Quotas, Tenant, TenantChange, UsageRow
from prefixgate.async_client import AsyncClient
from prefixgate.client import Client
from prefixgate.errors import Error
from prefixgate.results import (
    CacheStatus,
    Choice,
    Chunk,
    Completion,
    GenerateOptions,
    Model,
    ModelCacheStatus,
    ToolCall,
    ToolCallDelta,
    Usage,
    Warmed,
)

__all__ = [
    "AdminClient",
    "AsyncClient",
    "CacheStatus",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "Deletion",
    "Error",
    "GenerateOptions",
    "Key",
    "Model",
    "ModelCacheStatus",
    "NewKey",
    "Quotas",
    "Tenant",
    "TenantChange",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "UsageRow",
    "Warmed",
]
