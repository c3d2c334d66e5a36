"""The internal services' stubs, typed as grpc.aio makes them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import grpc

    from prefixgate.internal.v1.cache_pb2_grpc import CacheServiceAsyncStub
    from prefixgate.internal.v1.purges_pb2_grpc import PurgeRelayServiceAsyncStub
    from prefixgate.internal.v1.quotas_pb2_grpc import QuotaServiceAsyncStub
    from prefixgate.internal.v1.worker_pb2_grpc import WorkerServiceAsyncStub

    class CacheStub(CacheServiceAsyncStub):
        def __init__(self, channel: grpc.aio.Channel) -> None: ...

    class PurgeRelayStub(PurgeRelayServiceAsyncStub):
        def __init__(self, channel: grpc.aio.Channel) -> None: ...

    class QuotaStub(QuotaServiceAsyncStub):
        def __init__(self, channel: grpc.aio.Channel) -> None: ...

    class WorkerStub(WorkerServiceAsyncStub):
        def __init__(self, channel: grpc.aio.Channel) -> None: ...

else:
    from prefixgate.internal.v1.cache_pb2_grpc import CacheServiceStub as CacheStub
    from prefixgate.internal.v1.purges_pb2_grpc import PurgeRelayServiceStub as PurgeRelayStub
    from prefixgate.internal.v1.quotas_pb2_grpc import QuotaServiceStub as QuotaStub
    from prefixgate.internal.v1.worker_pb2_grpc import WorkerServiceStub as WorkerStub

__all__ = ["CacheStub", "PurgeRelayStub", "QuotaStub", "WorkerStub"]
