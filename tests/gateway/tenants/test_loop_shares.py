"""The division of the event loop's time, on a simulated clock."""

import asyncio
from collections import Counter

import pytest

from prefixgate_gateway.tenants.loop_shares import (
    BUSY_LOAD,
    LEAST_FOR_ANSWERS,
    TARGET_LOAD,
    LoopShare,
    LoopShares,
)

MESSAGE_SECONDS = 0.001


class Loop:
    """An event loop on which each tenant's messages arrive in bursts, ten times a second."""

    def __init__(self):
        self.now = self.cpu = 0.0
        self.shares = LoopShares(lambda: self.now, lambda: self.cpu)
        self.tenants = {}

    def run(self, wanted, other_work=0.0, seconds=10):
        """Returns the part of the time that each tenant got, and which were ever held."""
        began, next_burst, backlog = self.now, self.now, Counter()
        used, held, other_seconds = Counter(), set(), 0.0
        while self.now < began + seconds:
            if self.now >= next_burst:
                next_burst += 0.1
                backlog.update({t: round(x * 0.1 / MESSAGE_SECONDS) for t, x in wanted.items()})
            before = self.now
            for tenant in +backlog:
                share = self.tenants.setdefault(tenant, LoopShare())
                if share.paid_at <= self.now:
                    share.is_held, started = False, self.now
                    self._work(MESSAGE_SECONDS)
                    self.shares.charge(share, started)
                    backlog[tenant] -= 1
                    used[tenant] += MESSAGE_SECONDS / seconds
                    held |= {tenant} if share.is_held else set()
            if other_seconds < other_work * (self.now - began):
                self._work(MESSAGE_SECONDS)
                other_seconds += MESSAGE_SECONDS
            self.now += MESSAGE_SECONDS if self.now == before else 0
        return used, held

    def _work(self, seconds):
        self.now += seconds
        self.cpu += seconds


def test_a_lone_tenant_on_a_loop_that_is_not_busy_is_never_held():
    used, held = Loop().run({"lone": 0.5})
    assert used["lone"] == pytest.approx(0.5, abs=0.01) and not held


def test_a_tenant_that_would_fill_the_loop_gets_what_a_quiet_one_leaves():
    used, held = Loop().run({"loud": 2, "quiet": 0.05})
    assert held == {"loud"}
    assert used["quiet"] == pytest.approx(0.05, abs=0.005)
    assert used["loud"] == pytest.approx(TARGET_LOAD - 0.05, abs=0.03)


def test_tenants_that_want_more_than_their_part_get_equal_parts():
    used, _ = Loop().run({"loud": 0.6, "louder": 5})
    assert [used["loud"], used["louder"]] == pytest.approx([TARGET_LOAD / 2] * 2, abs=0.03)


@pytest.mark.parametrize(("other", "left"), [(0.3, TARGET_LOAD - 0.3), (0.6, LEAST_FOR_ANSWERS)])
def test_other_work_leaves_less_for_answers_but_never_nothing(other, left):
    used, _ = Loop().run({"loud": 2}, other)
    assert used["loud"] == pytest.approx(left, abs=0.03)


def test_nobody_is_held_once_the_loop_is_no_longer_busy():
    loop = Loop()
    assert loop.run({"a": 2, "b": 2})[1] == {"a", "b"}
    loop.run({"a": BUSY_LOAD - 0.15}, seconds=1)
    assert not loop.run({"a": BUSY_LOAD - 0.15})[1]


async def test_a_held_tenants_answers_go_on_in_order_and_it_stays_held_until_the_last():
    shares, share, seen = LoopShares(), LoopShare(), []
    share.is_held = True

    async def answer(number):
        await shares.wait(share)
        seen.append((number, share.is_held))

    await asyncio.gather(*map(answer, range(3)))
    assert seen == [(0, True), (1, True), (2, False)]
