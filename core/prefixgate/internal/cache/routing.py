"""How a request's worker is chosen, and what its parties must agree on to compare loads.

Load is outstanding work, in prompt tokens.
"""

from collections.abc import Iterable, Mapping
from hashlib import blake2b

# Routing takes the least `load + UNCACHED_WEIGHT * uncached tokens`. A weight over 1 accepts a
# longer queue to avoid a second copy of a prefix, which would push other blocks out.
UNCACHED_WEIGHT = 4

# A generated token takes a step of its own, so it costs several prompt tokens.
_OUTPUT_WEIGHT = 8
# max_tokens is often far above what is generated.
_OUTPUT_HORIZON = 128


def load_tokens(num_uncomputed: int, num_to_generate: int) -> int:
    return num_uncomputed + _OUTPUT_WEIGHT * min(num_to_generate, _OUTPUT_HORIZON)


def cheapest(loads: Mapping[str, int], cached_tokens: Mapping[str, int]) -> str:
    """Chooses among the workers in `loads`. The earlier one wins a tie."""
    # The prompt's length is the same on each, so cached tokens count against the cost instead.
    return min(loads, key=lambda worker: loads[worker] - UNCACHED_WEIGHT * cached_tokens[worker])


def rendezvous(key: bytes, worker_ids: Iterable[str]) -> list[str]:
    """Orders workers by affinity to `key`. One that joins or leaves moves only its own keys."""
    return sorted(worker_ids, key=lambda i: blake2b(key + i.encode(), digest_size=8).digest())
