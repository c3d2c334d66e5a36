"""What one gateway knows of one tenant's limits, and of its keys'."""

import time
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from prefixgate.internal.config.quotas import KeyQuota, Quota
from prefixgate.internal.v1 import limits_pb2 as pb
from prefixgate_gateway.limits.rate import Rate
from prefixgate_gateway.limits.recent_prefixes import RecentPrefixes

SLOT_ID_BYTES = 8
# After a failure, the gateway sends Redis all that it knows this many times, half a second apart.
# It trusts Redis again before the last. By then the other gateways have sent theirs.
RESYNCS_AFTER_A_FAILURE = 4
_MAX_IDLE_KEYS = 1024
_MAX_ENDED_SLOTS = 256  # The leases of any others expire.


class Terms(NamedTuple):
    """The limits that apply to one key's requests."""

    quota: Quota
    key: KeyQuota
    message: pb.Limits
    rates: Sequence[Rate]  # the tenant's and then the key's, each if it has a limit
    tokens_per_minute: int  # the lowest of them, or 0


def has_limits(quota: Quota, key: KeyQuota) -> bool:
    return bool(quota.max_concurrent_requests) or _has_rates(quota) or _has_rates(key)


class TenantLimiter:
    def __init__(self, tenant: str, gateway_id: str) -> None:
        self.tenant = tenant
        self.used_at = 0.0
        self.slots: set[bytes] = set()  # in use, by id
        self.num_unshared_slots = 0  # those that were given out without Redis
        self.is_crowded = False  # as Redis last said: over half of the slots are in use
        self.recent_prefixes = RecentPrefixes()
        self.resyncs_due = 0
        self._gateway_id = gateway_id
        self._ended_slots: dict[bytes, None] = {}  # that Redis may still count; oldest first
        self._rate = Rate(is_keys=False)
        self._key_rates: dict[str, Rate] = {}  # by the name of the key's window
        self._terms: dict[str, Terms] = {}  # likewise, and "" for the keys that have none

    @property
    def is_shared(self) -> bool:
        """Whether Redis decides. Otherwise this gateway keeps to its part of each limit."""
        return self.resyncs_due <= 1

    def terms(self, quota: Quota, key: KeyQuota, key_digest: str) -> Terms:
        """Returns the limits of a key's requests. The windows carry over when a limit is edited."""
        name = key_digest[:16] if _has_rates(key) else ""
        terms = self._terms.get(name)
        if not terms or terms.quota is not quota or (name and terms.key is not key):
            terms = self._terms[name] = self._new_terms(quota, key, name)
        return terms

    def end_slots(self, ids: Sequence[bytes], *, are_leased: bool) -> None:
        self.slots.difference_update(ids)
        if are_leased:
            self._ended_slots |= dict.fromkeys(ids)
            while len(self._ended_slots) > _MAX_ENDED_SLOTS:
                del self._ended_slots[next(iter(self._ended_slots))]

    def ended_slots(self, most: int = _MAX_ENDED_SLOTS) -> list[bytes]:
        """Returns the ids of the slots that have ended last, and that Redis may still count."""
        return [*islice(reversed(self._ended_slots), most)]

    def confirm(self, ended_slots: Iterable[bytes]) -> None:
        """Notes that Redis has heard of the end of these slots."""
        for slot_id in ended_slots:
            self._ended_slots.pop(slot_id, None)

    def resync(self, now: float) -> list[pb.Report]:
        """Returns the reports that tell Redis all that this gateway knows of the tenant."""
        limits = pb.Limits(tenant=self.tenant, gateway_id=self._gateway_id)
        slots = pb.Report(limits=limits, ended_slots=b"".join(self.ended_slots()))
        if any(terms.message.max_concurrent_requests for terms in self._terms.values()):
            slots.held_slots = b"".join(self.slots)
        reports = [slots]
        for terms in self._terms.values():
            if terms.rates and (not terms.message.key or terms.rates[-1].own.seconds):
                windows = [_window_of(rate, now) for rate in terms.rates]
                reports.append(pb.Report(limits=terms.message, windows=windows))
        return reports

    def _new_terms(self, quota: Quota, key: KeyQuota, name: str) -> Terms:
        self._rate.set_limits(quota.requests_per_minute, quota.tokens_per_minute)
        rates = [self._rate] if _has_rates(quota) else []
        message = pb.Limits(
            tenant=self.tenant,
            gateway_id=self._gateway_id,
            requests_per_minute=quota.requests_per_minute or 0,
            tokens_per_minute=quota.tokens_per_minute or 0,
            max_concurrent_requests=quota.max_concurrent_requests or 0,
        )
        if name:
            if name not in self._key_rates and len(self._key_rates) >= _MAX_IDLE_KEYS:
                self._forget_idle_keys()
            rates.append(rate := self._key_rates.setdefault(name, Rate(is_keys=True)))
            rate.set_limits(key.requests_per_minute, key.tokens_per_minute)
            message.key = name
            message.key_requests_per_minute = rate.max_requests
            message.key_tokens_per_minute = rate.max_tokens
        lowest = min((rate.max_tokens for rate in rates if rate.max_tokens), default=0)
        return Terms(quota, key, message, rates, lowest)

    def _forget_idle_keys(self) -> None:
        now = time.monotonic()
        for name, rate in [*self._key_rates.items()]:
            rate.own.expire(now)
            if not rate.own.seconds:
                del self._key_rates[name], self._terms[name]


def _has_rates(quota: Quota | KeyQuota) -> bool:
    return bool(quota.requests_per_minute or quota.tokens_per_minute)


def _window_of(rate: Rate, now: float) -> pb.Window:
    rate.own.expire(now)
    return pb.Window(
        seconds=[
            pb.Second(age_seconds=now - each.time, requests=each.requests, tokens=each.tokens)
            for each in rate.own.seconds
        ]
    )
