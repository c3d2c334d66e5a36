"""Words the refusals over a limit for the customer, who may not know of gateways or of Redis."""

import math

from prefixgate.internal.rpc.refusals import Kind, Refusal


def over_rate(kind: Kind, limit: int, seconds: float, *, is_keys: bool) -> Refusal:
    """Refuses a request for which a window has room in `seconds`."""
    unit = "requests" if kind is Kind.OVER_REQUEST_RATE else "tokens"
    problem = f"{_whose(is_keys)} limit of {{limit:,}} {unit} a minute leaves no room for now. "
    problem += "Try again in {seconds} s"
    return Refusal(kind, problem, retry_seconds=seconds, limit=limit, seconds=math.ceil(seconds))


def never_fits(num_tokens: int, limit: int, *, is_keys: bool) -> Refusal:
    problem = (
        f"this request can never fit {_whose(is_keys)} limit of {{limit:,}} tokens a minute: "
        "{num_tokens:,} of its input tokens are not cached. Send less at once"
    )
    return Refusal(Kind.ABOVE_TOKEN_RATE, problem, limit=limit, num_tokens=num_tokens)


def too_many_at_once(limit: int) -> Refusal:
    problem = "your limit of {limit:,} at once leaves no room for another request. "
    problem += "Try again when one has ended"
    return Refusal(Kind.TOO_MANY_CALLS, problem, retry_seconds=1, limit=limit)


def _whose(is_keys: bool) -> str:
    return "this API key's" if is_keys else "your"
