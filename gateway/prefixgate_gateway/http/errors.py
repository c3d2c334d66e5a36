"""The HTTP status and headers of a refusal, which are the same in every dialect."""

import math

from prefixgate.internal.rpc.refusals import Kind, Refusal

STATUSES = {
    Kind.INVALID: 400,
    Kind.CONTEXT_OVERFLOW: 400,
    Kind.UNAUTHENTICATED: 401,
    Kind.PERMISSION_DENIED: 403,
    Kind.NOT_FOUND: 404,
    Kind.UNKNOWN_ROUTE: 404,
    Kind.WRONG_METHOD: 405,
    Kind.BODY_TOO_SLOW: 408,
    Kind.READER_STALLED: 408,
    Kind.PURGED: 409,
    Kind.BODY_TOO_LARGE: 413,
    Kind.BODY_ENCODED: 415,
    Kind.TOO_MANY_CALLS: 429,
    Kind.OVER_REQUEST_RATE: 429,
    Kind.OVER_TOKEN_RATE: 429,
    Kind.ABOVE_TOKEN_RATE: 429,
    Kind.BUDGET_SPENT: 429,
    Kind.WORKER_FULL: 429,
    Kind.DOES_NOT_FIT: 429,
    Kind.CANCELLED: 499,  # Nobody is left to read it.
    Kind.MODEL_FAILED: 500,
    Kind.GATEWAY_FAILED: 500,
    Kind.UNSUPPORTED: 503,
    Kind.NO_DATABASE: 503,
    Kind.NO_PRICE: 503,
    Kind.UNAVAILABLE: 503,
}
_NO_RETRY = {"x-should-retry": "false"}
_HEADERS = {
    Kind.UNAUTHENTICATED: {"www-authenticate": "Bearer"},
    Kind.PURGED: _NO_RETRY,  # A retry would cache the purged text again.
    Kind.ABOVE_TOKEN_RATE: _NO_RETRY,
    Kind.BUDGET_SPENT: _NO_RETRY,
    Kind.NO_DATABASE: _NO_RETRY,
    Kind.NO_PRICE: _NO_RETRY,
    Kind.BODY_ENCODED: {"accept-encoding": "identity"},
}


def gateway_failed() -> Refusal:
    """Returns what a caller is told of an exception in the gateway."""
    return Refusal(Kind.GATEWAY_FAILED, "the gateway failed; see its log")


def error_headers(refusal: Refusal) -> dict[str, str]:
    """Returns the headers that tell a client what to do about a refusal."""
    headers = {**_HEADERS.get(refusal.kind, {})}
    if refusal.retry_seconds is not None:
        headers["retry-after"] = str(math.ceil(refusal.retry_seconds))
        headers["retry-after-ms"] = str(math.ceil(refusal.retry_seconds * 1000))
    return headers
