"""The eviction policy's batched cuts, against a one-block-at-a-time statement of its rules."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from prefixgate.internal.cache.eviction import Eviction, Usage

LAPSED_BEFORE = 30


@st.composite
def pools(draw):
    """Returns usages, and the last use of each tenant's evictable blocks, oldest first."""
    names = "abcd"
    owners = draw(st.lists(st.sampled_from(names), max_size=60))
    waiter = draw(st.sampled_from(names))
    times = {name: [t for t, owner in enumerate(owners) if owner == name] for name in names}
    usages = []
    for name in names:
        reserved, more, in_use = (draw(st.integers(0, 8)) for _ in range(3))
        awaited = draw(st.integers(0, 8)) if name == waiter else 0
        ceiling = reserved + more + draw(st.sampled_from([0, 3, 1000]))
        held = len(times[name]) + in_use
        usages.append(Usage(name, held, awaited, reserved, reserved + more, ceiling))
    return usages, times


def one_at_a_time(wanted, usages, times):
    evicted = []
    while True:
        holders = [s for s in usages if times[s.tenant]]
        victims = [s for s in holders if s.total > s.ceiling]
        if not victims and len(evicted) < wanted:
            victims = [
                s
                for s in holders
                if s.total > (s.reserved if times[s.tenant][0] <= LAPSED_BEFORE else s.share)
            ] or [s for s in holders if s.awaited]
        if not victims:
            return evicted
        victim = min(victims, key=lambda s: times[s.tenant][0])
        victim.held -= 1
        evicted.append(times[victim.tenant].pop(0))


@settings(max_examples=400)
@given(pools(), st.integers(0, 30), st.booleans())
def test_cuts_take_exactly_the_blocks_that_the_rules_name(pool, wanted, outdated):
    usages, times = pool
    copies = [replace(s) for s in usages], {name: list(each) for name, each in times.items()}
    expected = one_at_a_time(wanted, *copies)

    oldest = {name: -1 if outdated else each[0] for name, each in times.items() if each}
    eviction, evicted = Eviction(wanted, usages, oldest, LAPSED_BEFORE), []
    while cut := eviction.next_cut():
        left = times[cut.tenant]
        taken = [time for time in left[: cut.num_blocks] if time <= cut.not_after]
        del left[: len(taken)]
        evicted += taken
        eviction.record(cut, len(taken), left[0] if left else None)
    assert sorted(evicted) == sorted(expected)
