"""Corrects a worker's miss reason by what only the gateway knows."""

from prefixgate.internal.v1.worker_pb2 import Elsewhere
from prefixgate.v1 import gateway_pb2 as pb


def corrected_miss_reason(
    own: "pb.MissReason.ValueType", cached_tokens: int, elsewhere: Elsewhere
) -> "pb.MissReason.ValueType":
    """Returns the reason to report, where the worker found its `own` and reused these tokens."""
    if own == pb.MISS_REASON_NOT_LOADED:  # Had the store delivered, no other worker was needed.
        return own
    if cached_tokens < elsewhere.cached_tokens:
        return pb.MISS_REASON_CACHED_ON_BUSIER_WORKER
    if cached_tokens < elsewhere.stored_tokens:
        return pb.MISS_REASON_NOT_LOADED
    may_be_cached = elsewhere.index_unavailable and elsewhere.num_workers > 1
    may_be_stored = cached_tokens < elsewhere.unasked_tokens
    if own == pb.MISS_REASON_NEW_CONTENT and (may_be_cached or may_be_stored):
        return pb.MISS_REASON_UNKNOWN
    return own or pb.MISS_REASON_UNKNOWN
