"""Words the refusals over a limit for the customer, who may not know of gateways or of Redis."""

import math

from prefixgate.internal.rpc.refusals import Kind, Refusal


def over_rate(kind: Kind, limit: int, seconds: float, *, is_keys: bool) -> Refusal:
    """Refuses a request for which a window has room in `seconds`."""
    unit = "request" if kind is Kind.OVER_REQUEST_RATE else "token"
    problem = f"{_whose(is_keys)} {_limit_of(limit, unit)} a minute leaves no room for now. "
    problem += "Try again in {seconds} s"
    return Refusal(kind, problem, retry_seconds=seconds, limit=limit, seconds=math.ceil(seconds))


def never_fits(num_tokens: int, limit: int, *, is_keys: bool) -> Refusal:
    problem = (
        f"this request can never fit {_whose(is_keys)} {_limit_of(limit, 'token')} a minute: "
        "{num_tokens:,} of its input tokens are not cached. Send less at once"
    )
    return Refusal(Kind.ABOVE_TOKEN_RATE, problem, limit=limit, num_tokens=num_tokens)


def too_many_at_once(limit: int) -> Refusal:
    problem = f"your {_limit_of(limit, 'request')} at once is reached. "
    problem += "Try again when a request has ended"
    return Refusal(Kind.TOO_MANY_CALLS, problem, retry_seconds=1, limit=limit)


def _limit_of(limit: int, unit: str) -> str:
    """Returns the words for a limit, with the placeholder that a Refusal fills."""
    return f"limit of {{limit:,}} {unit}{'' if limit == 1 else 's'}"


def _whose(is_keys: bool) -> str:
    return "this API key's" if is_keys else "your"
