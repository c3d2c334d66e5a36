"""A worker's refusals that the gateway must tell from others with the same status."""

import grpc

from prefixgate.internal.rpc.calls import Refusal

# With INTERNAL, which gRPC also gives for a broken stream. Another worker would fail the same way.
MODEL_FAILED = "the model failed on this request"
# With RESOURCE_EXHAUSTED, after the number of tokens. Unlike a full queue, this lasts.
DO_NOT_FIT = "tokens do not fit beside other tenants' reservations"


def model_failed() -> Refusal:
    return Refusal(grpc.StatusCode.INTERNAL, MODEL_FAILED)


def do_not_fit(num_tokens: int) -> Refusal:
    message = f"{num_tokens} {DO_NOT_FIT}"
    return Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_seconds=60)
