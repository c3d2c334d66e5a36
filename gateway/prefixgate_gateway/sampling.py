"""From a request's public fields to the one message that the worker's sampler reads."""

import random

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate.v1.gateway_pb2 import GenerateRequest


def sampling_for(request: GenerateRequest, eos_ids: frozenset[int]) -> Sampling:
    return Sampling(
        temperature=request.temperature if request.HasField("temperature") else 1,
        top_p=request.top_p if request.HasField("top_p") else None,
        top_k=request.top_k,
        # Chosen here, so that a worker which resumes the answer draws the same tokens.
        seed=request.seed if request.HasField("seed") else random.getrandbits(63),
        stop_token_ids=() if request.ignore_eos else eos_ids,
    )
