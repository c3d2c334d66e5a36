from prefixgate.internal.rpc import released
from prefixgate.internal.v1 import cache_pb2 as pb


def test_without_plans_only_the_leased_worker_is_known_to_have_a_match():
    request = pb.AcquireRequest(candidates=[pb.Candidate(pool_id=name) for name in "ab"])
    short, long = pb.Plan(num_blocks=1, last_block=5), pb.Plan(num_blocks=3, last_block=7)
    reply = pb.AcquireResponse(pool_id="b", plan=long)
    assert released.plans_of(request, reply) == {"a": pb.Plan(), "b": long}
    reply.plans.extend([short, long])
    assert released.plans_of(request, reply) == {"a": short, "b": long}
