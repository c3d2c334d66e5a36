"""A refusal: why a call was not served, as data.

Code decides what to do by a refusal's `kind`, and never by its message. Each API then presents the
refusal in its own way, with its own status codes and its own names for the request's fields.
"""

# ruff: noqa: PIE796 (Kinds that share a status code are still distinct.)

import enum
from collections.abc import Callable

import grpc

# A place in a request. ("messages", 2, "role") is written as messages[2].role.
FieldPath = tuple[str | int, ...]

OMITTED: FieldPath = ("omitted",)  # of a RunRequest

_NO_NAME = '""'
_MAX_PATH_CHARS = 100  # An unknown field's name is the caller's text, and can be of any length.


class Kind(enum.Enum):
    """What went wrong. Each kind has a gRPC status code, which logs and metrics use too."""

    code: grpc.StatusCode

    def __new__(cls, code: grpc.StatusCode) -> "Kind":
        kind = object.__new__(cls)
        kind._value_, kind.code = len(cls.__members__), code
        return kind

    # The request is at fault.
    INVALID = grpc.StatusCode.INVALID_ARGUMENT
    CONTEXT_OVERFLOW = grpc.StatusCode.INVALID_ARGUMENT
    BODY_TOO_LARGE = grpc.StatusCode.INVALID_ARGUMENT
    BODY_TOO_SLOW = grpc.StatusCode.INVALID_ARGUMENT
    BODY_ENCODED = grpc.StatusCode.INVALID_ARGUMENT
    MESSAGE_TOO_LARGE = grpc.StatusCode.RESOURCE_EXHAUSTED
    MESSAGE_TOO_SLOW = grpc.StatusCode.DEADLINE_EXCEEDED
    UNKNOWN_ROUTE = grpc.StatusCode.NOT_FOUND
    WRONG_METHOD = grpc.StatusCode.NOT_FOUND
    NOT_FOUND = grpc.StatusCode.NOT_FOUND
    ALREADY_EXISTS = grpc.StatusCode.ALREADY_EXISTS
    UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED
    PERMISSION_DENIED = grpc.StatusCode.PERMISSION_DENIED

    # The request is over a limit, and may succeed after `retry_seconds`.
    TOO_MANY_CALLS = grpc.StatusCode.RESOURCE_EXHAUSTED
    OVER_REQUEST_RATE = grpc.StatusCode.RESOURCE_EXHAUSTED
    OVER_TOKEN_RATE = grpc.StatusCode.RESOURCE_EXHAUSTED
    WORKER_FULL = grpc.StatusCode.RESOURCE_EXHAUSTED  # for now: its queue, or its room for pins
    DOES_NOT_FIT = grpc.StatusCode.RESOURCE_EXHAUSTED  # beside other tenants' reservations

    # The request is over a limit, and a retry will not help.
    ABOVE_TOKEN_RATE = grpc.StatusCode.RESOURCE_EXHAUSTED  # It needs more than a minute's tokens.
    BUDGET_SPENT = grpc.StatusCode.RESOURCE_EXHAUSTED

    # The request was ended while it ran.
    CANCELLED = grpc.StatusCode.CANCELLED
    READER_STALLED = grpc.StatusCode.DEADLINE_EXCEEDED
    PURGED = grpc.StatusCode.ABORTED

    # The service is at fault.
    UNAVAILABLE = grpc.StatusCode.UNAVAILABLE
    STORE_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE
    UNSUPPORTED = grpc.StatusCode.FAILED_PRECONDITION  # as deployed, so a retry will not help
    NO_DATABASE = grpc.StatusCode.FAILED_PRECONDITION
    NO_PRICE = grpc.StatusCode.FAILED_PRECONDITION  # so the caller's budget could not be kept
    PROTOCOL_MISMATCH = grpc.StatusCode.UNIMPLEMENTED
    MODEL_FAILED = grpc.StatusCode.INTERNAL  # Another worker would fail in the same way.
    GATEWAY_FAILED = grpc.StatusCode.UNKNOWN


class Refusal(Exception):
    """Ends a call with an error that its caller should see.

        Refusal(Kind.INVALID, "must be below {limit}", field=("min_tokens",), limit=("max_tokens",))

    has the message "min_tokens must be below max_tokens". The message is the field's path and then
    `problem`. If there are `values`, they fill the placeholders in `problem`, so a caller's text
    then belongs in a value. A value that is a tuple is another field's path.
    """

    def __init__(
        self,
        kind: Kind,
        problem: str,
        *,
        field: FieldPath = (),
        retry_seconds: float | None = None,
        **values: int | str | FieldPath,
    ) -> None:
        super().__init__()
        self.kind = kind
        self.problem = problem
        self.field = field
        self.retry_seconds = retry_seconds
        self.values = values

    def __str__(self) -> str:
        return self.message

    @property
    def code(self) -> grpc.StatusCode:
        return self.kind.code

    @property
    def message(self) -> str:
        """The refusal as a sentence."""
        problem = self.problem
        if self.values:
            written = {k: path_text(v) for k, v in self.values.items() if isinstance(v, tuple)}
            problem = problem.format_map(self.values | written)
        if not self.field:
            return problem
        space = "" if problem[0] in ":," else " "
        return f"{path_text(self.field)}{space}{problem}"

    def rename_fields(self, rename: Callable[[FieldPath], FieldPath]) -> None:
        """Replaces each field's path with the one that another API has for that field."""
        self.field = self.field and rename(self.field)
        self.values |= {k: rename(v) for k, v in self.values.items() if isinstance(v, tuple)}


def path_text(path: FieldPath) -> str:
    """Writes a path as messages show it."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step or _NO_NAME}" for step in path)
    return "".join(steps).removeprefix(".")[:_MAX_PATH_CHARS]


def model_failed() -> Refusal:
    return Refusal(Kind.MODEL_FAILED, "the model failed on this request")


def store_unavailable(cause: object) -> Refusal:
    """Returns the refusal for a failed call to the store. `cause` is for operators."""
    return Refusal(Kind.STORE_UNAVAILABLE, f"the store failed or did not answer: {cause}")


def does_not_fit(num_tokens: int) -> Refusal:
    problem = f"{num_tokens} tokens do not fit beside other tenants' reservations"
    return Refusal(Kind.DOES_NOT_FIT, problem, retry_seconds=60)


def omitted_blocks_missing() -> Refusal:
    """Returns a worker's refusal of a request that its gateway must send again, in full."""
    return Refusal(Kind.INVALID, "names blocks that the worker does not have", field=OMITTED)


def purged() -> Refusal:
    return Refusal(Kind.PURGED, "the tenant's cache was purged")
