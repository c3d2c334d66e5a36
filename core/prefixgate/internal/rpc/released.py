"""What a peer of release 0.1 sends and expects. A fleet runs both releases during an upgrade."""

from prefixgate.internal.v1 import cache_pb2
from prefixgate.internal.v1 import worker_pb2 as pb


def plans_of(
    request: cache_pb2.AcquireRequest, reply: cache_pb2.AcquireResponse
) -> dict[str, cache_pb2.Plan]:
    """By worker id. An old cache service tells only the deepest, so the others count as empty."""
    ids = [candidate.pool_id for candidate in request.candidates]
    if reply.plans:
        return dict(zip(ids, reply.plans, strict=True))
    return {each: reply.plan if each == reply.pool_id else cache_pb2.Plan() for each in ids}


def sampling_of(spec: pb.RunRequest) -> pb.Sampling:
    if spec.HasField("sampling"):
        return spec.sampling
    return pb.Sampling(
        temperature=spec.temperature,
        top_p=spec.top_p,
        top_k=spec.top_k,
        seed=spec.seed,
        stop_token_ids=spec.stop_token_ids,
    )
