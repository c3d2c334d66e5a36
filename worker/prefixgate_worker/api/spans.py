"""A request's stages as spans. They are made at its end, so the engine only notes the times."""

import time

from prefixgate.internal.runtime import tracing
from prefixgate_worker.request import Request


def record_stages(request: Request, worker_id: str) -> None:
    cached = request.cached_tokens or 0
    tracing.describe(
        {
            "prefixgate.worker_id": worker_id,
            "prefixgate.input_tokens": request.num_input,
            "prefixgate.cached_tokens": cached,
        }
    )
    stages = [
        ("queue", request.arrived_at, {}),
        ("load", request.loading_at, {"prefixgate.loaded_tokens": request.loaded_tokens}),
        ("prefill", request.prefill_at, {"prefixgate.tokens": request.num_input - cached}),
        ("decode", request.first_token_at, {"prefixgate.tokens": len(request.logprobs)}),
    ]
    end = time.monotonic()
    for name, start, attributes in reversed(stages):  # Each lasts until the next that it reached.
        if start:
            tracing.record(name, start, end, attributes)
            end = start
