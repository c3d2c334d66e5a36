from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_worker.recent_inputs import RecentInputs


def figures(recent, tenant):
    recent.add_to([status := pb.CacheStatus(tenant=tenant)])
    misses = {each.reason: (each.requests, each.missed_tokens) for each in status.recent_misses}
    return status.recent_prompt_tokens, status.recent_cached_tokens, misses


def test_an_input_counts_for_at_least_12_minutes_and_at_most_15():
    now = 0
    recent = RecentInputs(lambda: now)
    recent.count("a", pb.MISS_REASON_EVICTED, 100, 16)
    now = 179
    recent.count("a", pb.MISS_REASON_NONE, 50, 48)
    now = 600
    recent.count("a", pb.MISS_REASON_EVICTED, 30, 0)
    now = 899
    assert figures(recent, "a") == (180, 64, {pb.MISS_REASON_EVICTED: (2, 114)})
    now = 900
    assert figures(recent, "a") == (30, 0, {pb.MISS_REASON_EVICTED: (1, 30)})
    now = 1500
    assert figures(recent, "a") == (0, 0, {})


def test_forgetting_a_tenant_leaves_the_others():
    recent = RecentInputs(lambda: 0)
    for tenant in "ab":
        recent.count(tenant, pb.MISS_REASON_BYPASSED, 20, 0)
    recent.forget("a")
    assert figures(recent, "a") == (0, 0, {})
    assert figures(recent, "b") == (20, 0, {pb.MISS_REASON_BYPASSED: (1, 20)})
