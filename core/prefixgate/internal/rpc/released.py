"""What a peer of release 0.1 sends and expects. A fleet runs both releases during an upgrade."""

from prefixgate.internal.v1 import cache_pb2
from prefixgate.internal.v1 import worker_pb2 as pb

ABILITIES = frozenset(
    {
        pb.ABILITY_ERASE,
        pb.ABILITY_PIN,
        pb.ABILITY_QUOTAS,
        pb.ABILITY_PUBLIC_PREFIXES,
        pb.ABILITY_RESUME,
    }
)


def abilities_of(status: pb.WatchResponse) -> frozenset["pb.Ability.ValueType"]:
    return frozenset(status.declaration.abilities) if status.HasField("declaration") else ABILITIES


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


def copy_sampling(spec: pb.RunRequest) -> None:
    """Fills the old fields too. Without them an old worker would answer greedily, and not stop."""
    sampling = spec.sampling
    spec.temperature, spec.top_k, spec.seed = sampling.temperature, sampling.top_k, sampling.seed
    spec.top_p = sampling.top_p if sampling.HasField("top_p") else 1
    spec.stop_token_ids[:] = sampling.stop_token_ids
