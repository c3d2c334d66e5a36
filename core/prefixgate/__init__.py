"""The prefixgate client.

The names below and the stubs in `prefixgate.v1` are public. Everything else is internal.
"""

from prefixgate.async_client import AsyncClient
from prefixgate.client import Client
from prefixgate.errors import Error
from prefixgate.results import (
    CacheStatus,
    Chunk,
    Completion,
    GenerateOptions,
    Model,
    ModelCacheStatus,
    Usage,
    Warmed,
)

__all__ = [
    "AsyncClient",
    "CacheStatus",
    "Chunk",
    "Client",
    "Completion",
    "Error",
    "GenerateOptions",
    "Model",
    "ModelCacheStatus",
    "Usage",
    "Warmed",
]
