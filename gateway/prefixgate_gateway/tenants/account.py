"""What one tenant is using on this gateway: its slots, and its token rate."""

import time
from collections import Counter
from collections.abc import Callable

from prefixgate.internal.config.quotas import Quota
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_gateway.tenants.records import TenantRecord
from prefixgate_gateway.tenants.throttle import TenantThrottle


class Account:
    """One tenant's running totals. They carry over when the tenant's quota is edited.

    The token rate is a leaky bucket, which holds a minute's tokens and drains at that rate.
    """

    def __init__(self, record: TenantRecord, clock: Callable[[], float] = time.monotonic) -> None:
        self.tenant = record.full_name
        self.record = record
        self.quota = record.quota  # in force, with its plan's
        self.plan_is_gone = False
        self.slots: Counter[str] = Counter()  # in use, by the kind of call
        self.throttle = TenantThrottle()
        self._clock = clock
        self._spent = 0.0  # the tokens in the bucket
        self._spent_at = clock()

    def set_quota(self, quota: Quota | None) -> None:
        """Sets the quotas in force. None means that the tenant's plan is gone."""
        self.quota, self.plan_is_gone = quota or self.quota, quota is None

    def admit(self, num_tokens: int) -> None:
        """Charges an input to the token rate, or raises Refusal if there is no room for it.

        An input that is larger than the whole limit is admitted when the bucket is empty.
        """
        if (limit := self.quota.tokens_per_minute_per_gateway) is not None:
            self.charge(0)
            if (excess := self._spent + min(num_tokens, limit) - limit) > 0:
                raise Refusal(
                    Kind.OVER_TOKEN_RATE,
                    "over tokens_per_minute_per_gateway ({limit})",
                    retry_seconds=excess * 60 / limit,
                    limit=limit,
                )
        self.charge(num_tokens)

    def seconds_over_rate(self, input_tokens: int = 0) -> float:
        """Returns how long a request that paid `input_tokens` must wait for the token rate.

        An input above the limit was admitted whole, so its own answer does not wait for it.
        """
        if (limit := self.quota.tokens_per_minute_per_gateway) is None:
            return 0
        self.charge(0)
        return max(0.0, self._spent - max(limit, input_tokens)) * 60 / limit

    def charge(self, num_tokens: int) -> None:
        """Adds tokens to the bucket, even beyond its limit. A negative number is a refund."""
        if (limit := self.quota.tokens_per_minute_per_gateway) is not None:
            now = self._clock()
            left = max(0.0, self._spent - (now - self._spent_at) * limit / 60)
            self._spent, self._spent_at = max(0.0, left + num_tokens), now
