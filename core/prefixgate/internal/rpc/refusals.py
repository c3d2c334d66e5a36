"""Refusals that the gateway must tell from others with the same status."""

import grpc

from prefixgate.internal.rpc.calls import Refusal

# With INTERNAL, which gRPC also gives for a broken stream. Another worker would fail the same way.
MODEL_FAILED = "the model failed on this request"
# With RESOURCE_EXHAUSTED, after the number of tokens. Unlike a full queue, this lasts.
DO_NOT_FIT = "tokens do not fit beside other tenants' reservations"
# With UNAVAILABLE, which gRPC also gives for a peer that is away. What follows it is for operators.
STORE_AWAY = "the store failed or did not answer"


def model_failed() -> Refusal:
    return Refusal(grpc.StatusCode.INTERNAL, MODEL_FAILED)


def store_away(detail: object) -> Refusal:
    return Refusal(grpc.StatusCode.UNAVAILABLE, f"{STORE_AWAY}: {detail}")


def is_store_away(error: grpc.aio.AioRpcError) -> bool:
    return str(error.details()).startswith(STORE_AWAY)


def do_not_fit(num_tokens: int) -> Refusal:
    message = f"{num_tokens} {DO_NOT_FIT}"
    return Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_seconds=60)


def purged() -> Refusal:
    return Refusal(grpc.StatusCode.ABORTED, "the tenant's cache was purged")
