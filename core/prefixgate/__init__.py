"""The prefixgate client.

The names below and the stubs in `prefixgate.v1` are public. Everything else is internal.
"""

import importlib
from typing import TYPE_CHECKING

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
    "KeyQuotas",
    "Misses",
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

# Each name is imported on its first use. Importing any of `prefixgate.internal` runs this file, and
# the cache's policy must import where gRPC and protobuf are not installed.
if TYPE_CHECKING:
    from prefixgate.admin_client import AdminClient
    from prefixgate.admin_results import Deletion, Key, NewKey, Tenant, TenantChange, UsageRow
    from prefixgate.async_client import AsyncClient
    from prefixgate.client import Client
    from prefixgate.errors import Error
    from prefixgate.quotas import KeyQuotas, Quotas
    from prefixgate.results import (
        CacheStatus,
        Choice,
        Chunk,
        Completion,
        GenerateOptions,
        Misses,
        Model,
        ModelCacheStatus,
        ToolCall,
        ToolCallDelta,
        Usage,
        Warmed,
    )
else:
    _MODULES = (
        "errors",
        "quotas",
        "results",
        "admin_results",
        "client",
        "async_client",
        "admin_client",
    )

    def __getattr__(name: str) -> object:
        for module_name in _MODULES if name in __all__ else ():
            module = importlib.import_module(f"{__name__}.{module_name}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
