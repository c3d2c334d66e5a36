"""One request's part of its tenant's limits, from its claim to its end.

A request claims a slot, its uncached input and its first output tokens when it looks its prompt up
in the index. It then asks for more output before its worker may generate that. So a limit holds
however fast the workers are. At its end the request gets back what it did not use.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple, Protocol

from prefixgate.internal.cache.runs import run_blocks
from prefixgate.internal.runtime.serving import wait_for
from prefixgate.internal.v1 import limits_pb2 as pb
from prefixgate_gateway.limits import refusals
from prefixgate_gateway.limits.limiter import SLOT_ID_BYTES, TenantLimiter, Terms
from prefixgate_gateway.limits.rate import part_of
from prefixgate_gateway.request.job import Job

_RESERVED_PART = 50  # A gateway reserves about 1/50 of a token rate for output that is yet to come.
_ASK_AGAIN_SECONDS = 0.25
_ENDED_SLOTS_IN_A_CLAIM = 8
_slot_numbers = count(secrets.randbits(8 * SLOT_ID_BYTES - 1))  # unlike other gateways'


class Input(NamedTuple):
    """What a claim needs to know of the prompt that is being looked up."""

    hashes: Sequence[bytes]  # of the blocks that it could reuse
    public_blocks: int  # those that a worker holds for everyone
    block_size: int


@dataclass(slots=True)
class Use:
    """What requests under the same limits have to tell Redis. It becomes one report."""

    limiter: TenantLimiter
    limits: pb.Limits
    wanted_tokens: int  # A request that wants any has a report to itself.
    tokens: int = 0
    held_slots: list[bytes] = field(default_factory=list)
    ended_slots: list[bytes] = field(default_factory=list)

    def report(self) -> pb.Report:
        return pb.Report(
            limits=self.limits,
            held_slots=b"".join(self.held_slots),
            ended_slots=b"".join(self.ended_slots),
            tokens=self.tokens,
            wanted_tokens=self.wanted_tokens,
        )


class Outbox(Protocol):
    """Takes what permits have to tell Redis."""

    def put(self, permit: "Permit", *, is_urgent: bool) -> None: ...

    def resync(self, limiter: TenantLimiter, *, has_failed: bool) -> None: ...

    def num_gateways(self) -> int: ...


class Permit:
    def __init__(
        self, job: Job, limiter: TenantLimiter, terms: Callable[[], Terms], outbox: Outbox
    ) -> None:
        """`terms` gives the limits in force, which may be edited while the request runs."""
        self.limiter = limiter
        self.is_admitted = False
        self.on_admitted: Callable[[int], None] | None = None  # takes the number of slots
        self.wanted_slots = 1
        self.input_tokens = 0  # if nothing is cached, and from the admission on, as charged
        self._job = job
        self._read_terms = terms
        self._terms = terms()  # read again at its claim, and then every second
        self._outbox = outbox
        self._slots: list[bytes] = []
        self._is_leased = False  # Redis may have its slots.
        self._is_shared = True  # Redis admitted it.
        self._has_ended = False
        self._output_tokens = 0  # charged so far
        self._credit = 0  # the part of that output which no worker has been allowed yet
        self._unreported = 0  # tokens
        self._wanted = 0  # output tokens that it has asked for
        self._ask_at = 0.0
        self._answered: asyncio.Event | None = None  # made when an answer first has to wait

    def check(self) -> None:
        """Raises Refusal if this gateway alone can tell that the request is over a limit."""
        terms, now = self._terms, time.monotonic()
        for rate in terms.rates:
            rate.check(now)
        if 0 < (limit := terms.message.max_concurrent_requests) <= len(self.limiter.slots):
            raise refusals.too_many_at_once(limit)

    def fill_claim(self, claim: pb.Claim, given: Input) -> None:
        """Writes what the request asks of Redis. Pass the answer to `accept`."""
        self._terms = self._read_terms()
        limits = self._terms.message
        claim.limits.CopyFrom(limits)
        claim.input_tokens, claim.output_tokens = self.input_tokens, self._output_tokens
        claim.block_size = given.block_size
        claim.public_tokens = given.public_blocks * given.block_size
        claim.run_tokens = run_blocks(given.block_size) * given.block_size
        if limits.max_concurrent_requests:
            self._is_leased = True
            claim.slots = b"".join(self._slot_ids())
            claim.ended_slots = b"".join(self.limiter.ended_slots(_ENDED_SLOTS_IN_A_CLAIM))

    def accept(self, verdict: pb.Verdict, given: Input) -> None:
        """Admits the request as Redis has, or raises the Refusal that it gave."""
        terms, now = self._terms, time.monotonic()
        self.limiter.is_crowded = verdict.is_crowded
        for rate, others in zip(terms.rates, verdict.windows, strict=True):
            rate.note_others(now, others)
            if not others.has_own and rate.has_own_requests(now):
                self._outbox.resync(self.limiter, has_failed=False)
        if not verdict.exceeded:
            self._admit(verdict.input_tokens, verdict.num_slots or self.wanted_slots, given)
            return
        self._is_leased = False
        if verdict.exceeded == pb.LIMIT_CONCURRENCY:
            raise refusals.too_many_at_once(terms.message.max_concurrent_requests)
        raise terms.rates[-1 if verdict.is_keys else 0].refusal_in(verdict, now)

    def abandon_claim(self) -> None:
        """Counts a request that ends before its verdict, and has Redis drop its tokens."""
        self._count(1, 0)
        self._outbox.resync(self.limiter, has_failed=False)

    def decide_alone(self, given: Input, *, has_failed: bool) -> None:
        """Admits the request within this gateway's part of each limit, or raises Refusal.

        `has_failed` means that its claim got no answer. During an outage, a request makes none.
        """
        self._terms = self._read_terms()
        terms, limiter, now = self._terms, self.limiter, time.monotonic()
        if limiter.is_shared:
            self._outbox.resync(limiter, has_failed=has_failed)
        num_gateways, num_slots = self._outbox.num_gateways(), self.wanted_slots
        cached = max(given.public_blocks, limiter.recent_prefixes.num_known(given.hashes))
        num_tokens = self.input_tokens - cached * given.block_size
        for rate in terms.rates:
            rate.check_part(now, num_tokens, num_gateways)
        if limit := terms.message.max_concurrent_requests:
            part = part_of(limit, num_gateways) - limiter.num_unshared_slots
            if (num_slots := min(num_slots, part, limit - len(limiter.slots))) <= 0:
                raise refusals.too_many_at_once(limit)
            self._is_leased = True
        limiter.num_unshared_slots += num_slots
        self._is_shared = False
        self._admit(num_tokens, num_slots, given)

    def output_window(self, most: int) -> int:
        """Returns how much output one answer should reserve at a time, up to `most`."""
        if not (limit := self._terms.tokens_per_minute):
            return most
        return min(most, limit // _RESERVED_PART // (len(self.limiter.slots) or 1))

    def take_output(self, wanted: int) -> int:
        """Returns how many of these tokens a worker may generate now. If none, it asks for more."""
        if not (limit := self._terms.tokens_per_minute):
            return wanted
        if not self.is_admitted:  # They become part of its claim.
            self._output_tokens = wanted
            return wanted
        if not self._credit:
            self._ask(min(wanted * len(self._slots), max(wanted, limit // _RESERVED_PART)))
        taken = min(wanted, self._credit)
        self._credit -= taken
        return taken

    async def wait_for_output(self, wanted: int) -> int:
        """As `take_output`, but waits until it can return at least one token."""
        while not (taken := self.take_output(wanted)):
            self._answered = self._answered or asyncio.Event()
            self._answered.clear()
            await wait_for(self._answered, _ASK_AGAIN_SECONDS)
        return taken

    def return_output(self, num_tokens: int) -> None:
        """Keeps output that one worker did not generate, for the request's next attempt."""
        if self._terms.tokens_per_minute and num_tokens > 0:
            self._credit += num_tokens

    def charge_overrun(self, num_tokens: int) -> None:
        """Charges output that a worker generated beyond its allowance. It may then be sent."""
        if self._terms.tokens_per_minute:
            self._grant(num_tokens)
            self._unreported += num_tokens

    def catch_up(self) -> None:
        """Corrects the charge for the input to the workers' count, and renews the slots."""
        usage = self._job.usage()
        if not self._terms.tokens_per_minute:  # A rate that is added later starts from here.
            self._output_tokens = usage.completion_tokens
        self._terms = self._read_terms()
        computed = usage.prompt_tokens - usage.cached_tokens
        if computed > self.input_tokens or all(a.generated_tokens for a in self._job.leaders):
            self._charge(computed - self.input_tokens)
            self.input_tokens = computed
        self._report_soon()

    def end(self) -> None:
        """Frees the slots, and corrects the charge to the request's usage."""
        self._has_ended, self._wanted, self.on_admitted = True, 0, None
        self.limiter.end_slots(self._slots, are_leased=self._is_leased)
        if self.is_admitted:
            usage = self._job.usage()
            used = usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens
            self._charge(used - self.input_tokens - self._output_tokens)
            self.limiter.num_unshared_slots -= 0 if self._is_shared else len(self._slots)
        self._report_soon()

    def add_use(self, batch: "dict[Permit | int, Use]") -> None:
        """Adds what Redis has yet to hear to a batch.

        A request that wants tokens is the key of its own use, whose answer goes to `answer_ask`.
        """
        limits = self._terms.message
        key = self if self._wanted else id(limits)
        if not (use := batch.get(key)):
            use = batch[key] = Use(self.limiter, limits, self._wanted)
        use.tokens += self._unreported
        self._unreported = 0
        if self._is_leased:
            (use.ended_slots if self._has_ended else use.held_slots).extend(self._slots)

    def drop_unreported(self) -> None:
        """Notes that a resync tells Redis of the tokens that this permit has yet to report."""
        self._unreported = 0

    def answer_ask(self, asked: int, wait_seconds: float) -> None:
        """Takes Redis's answer to an ask for tokens. A negative wait means that there was none."""
        self._wanted = 0
        if wait_seconds > 0:
            self._ask_at = time.monotonic() + min(wait_seconds, _ASK_AGAIN_SECONDS)
            return
        if wait_seconds == 0 and self._has_ended:
            self._unreported -= asked
            self._outbox.put(self, is_urgent=False)
        elif wait_seconds == 0:
            self._grant(asked)
        if self._answered:
            self._answered.set()

    def _slot_ids(self) -> list[bytes]:
        if not self._slots:
            self._slots = [
                n.to_bytes(SLOT_ID_BYTES) for n in islice(_slot_numbers, self.wanted_slots)
            ]
        return self._slots

    def _admit(self, input_tokens: int, num_slots: int, given: Input) -> None:
        if 0 < self._terms.tokens_per_minute <= self.input_tokens * _RESERVED_PART:
            self.limiter.recent_prefixes.remember(given.hashes)
        self.is_admitted, self.input_tokens = True, input_tokens
        self._slots = self._slot_ids()[:num_slots]
        self.limiter.slots.update(self._slots)
        self._count(1, input_tokens + self._output_tokens)
        if self.on_admitted:
            self.on_admitted(num_slots)

    def _ask(self, num_tokens: int) -> None:
        now = time.monotonic()
        if not self.limiter.is_shared:
            num_gateways = self._outbox.num_gateways()
            if all(rate.part_has_tokens(now, num_gateways) for rate in self._terms.rates):
                self._grant(num_tokens)
        elif not self._wanted and now >= self._ask_at:
            self._wanted = num_tokens
            self._outbox.put(self, is_urgent=True)

    def _grant(self, num_tokens: int) -> None:
        self._count(0, num_tokens)
        self._output_tokens += num_tokens
        self._credit += num_tokens

    def _charge(self, num_tokens: int) -> None:
        if num_tokens and self._terms.tokens_per_minute:
            self._count(0, num_tokens)
            self._unreported += num_tokens

    def _count(self, requests: int, tokens: int) -> None:
        now, is_shared = time.monotonic(), self.limiter.is_shared
        for rate in self._terms.rates:
            rate.add(now, requests, tokens, is_shared=is_shared)

    def _report_soon(self) -> None:
        if self._unreported or self._is_leased:
            self._outbox.put(self, is_urgent=self._has_ended and self.limiter.is_crowded)
