"""Writes a refusal as OpenAI's error body."""

from prefixgate.internal.rpc.refusals import Kind, Refusal, path_text
from prefixgate_gateway.http.errors import STATUSES
from prefixgate_gateway.http.fields import Json

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}  # by status
_CODES = {
    Kind.CONTEXT_OVERFLOW: "context_length_exceeded",
    Kind.UNAUTHENTICATED: "invalid_api_key",
    Kind.PERMISSION_DENIED: "permission_denied",
    Kind.NOT_FOUND: "model_not_found",
    Kind.READER_STALLED: "reader_stalled",
    Kind.PURGED: "cache_purged",
    Kind.MODEL_FAILED: "model_failed",
    Kind.UNSUPPORTED: "no_able_worker",
    Kind.UNAVAILABLE: "no_worker",
    **{kind: "rate_limit_exceeded" for kind, status in STATUSES.items() if status == 429},
    Kind.BUDGET_SPENT: "insufficient_quota",
    Kind.NO_DATABASE: "no_database",
    Kind.NO_PRICE: "no_price",
}


def error_body(refusal: Refusal) -> Json:
    error_type = _TYPES.get(STATUSES[refusal.kind], "invalid_request_error")
    message, code = refusal.message, _CODES.get(refusal.kind)
    if refusal.kind is Kind.BUDGET_SPENT:
        error_type = _CODES[refusal.kind]  # As OpenAI's does.
    if refusal.kind is Kind.CONTEXT_OVERFLOW:
        message += f" ({code})"  # LangChain looks for the code here, and not in its field.
    param = path_text(refusal.field) or None
    return {"error": {"message": message, "type": error_type, "param": param, "code": code}}
