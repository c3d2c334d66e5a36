"""OpenAI's x-ratelimit-* headers, which tell a caller what is left of its limits."""

import math
import time
from collections.abc import Sequence

from prefixgate_gateway.limits.rate import Rate

_UNITS = ("requests", "tokens")
RATE_HEADERS = tuple(
    f"x-ratelimit-{what}-{unit}" for unit in _UNITS for what in ("limit", "remaining", "reset")
)


def rate_headers(rates: Sequence[Rate]) -> dict[str, str]:
    """Returns the headers of each limit that applies: the tenant's or the key's, if it has less."""
    now, headers = time.monotonic(), {}
    for unit, *rooms in zip(_UNITS, *(rate.room(now) for rate in rates), strict=True):
        if room := min(filter(None, rooms), default=None):
            headers[f"x-ratelimit-limit-{unit}"] = str(room.limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(room.remaining)
            headers[f"x-ratelimit-reset-{unit}"] = f"{math.ceil(room.reset_seconds)}s"
    return headers
