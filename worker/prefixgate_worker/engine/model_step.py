"""What one step asks of the runner, and the function that does it on the model's thread."""

from collections.abc import Sequence
from typing import NamedTuple

from prefixgate_worker.kv.manager import KVManager
from prefixgate_worker.policy.protocols import Transfer
from prefixgate_worker.request import Request
from prefixgate_worker.runner import Chunk, DeviceLost, Runner, Sampled, Swaps

Outcome = Sequence[Sampled] | Exception


class ModelStep(NamedTuple):
    """One step's work, in order. Each part may reuse physical blocks of the parts before it."""

    saves: Sequence[Transfer]  # blocks to read, for the store
    freed: Sequence[int]  # physical blocks to zero
    swaps: Swaps
    loads: Sequence[Transfer]  # blocks to write, from the store
    chunks: Sequence[Chunk]

    @property
    def is_empty(self) -> bool:
        return not (self.chunks or self.freed or self.saves or self.loads or any(self.swaps))


def wants_token(request: Request, num_tokens: int) -> bool:
    """Returns whether a step that computes `num_tokens` of the request should sample a token."""
    return num_tokens == request.num_uncomputed and request.spec.max_tokens > 0


def chunk_of(request: Request, num_tokens: int, kv: KVManager, draft: Sequence[int] = ()) -> Chunk:
    """Returns the request's next `num_tokens` as a chunk, and maps their blocks to the device."""
    start, end = request.num_computed, request.num_computed + num_tokens
    token_ids = request.tokens[start:end].tolist()
    table = kv.block_map.device_table(request, -(-end // request.block_size))
    state = kv.state_table(request, num_tokens)
    if not wants_token(request, num_tokens):
        return Chunk(token_ids, start, table, None, state=state)
    steering = request.steering()
    return Chunk([*token_ids, *draft], start, table, request.sampling, steering, len(draft), state)


def execute(runner: Runner, step: ModelStep) -> Sequence[Outcome]:
    """Does a step's work, and returns each chunk's sampled tokens or its exception.

    The call itself raises if blocks cannot be zeroed or copied, or if the device is lost. That ends
    the worker.
    """
    for transfer in step.saves:
        transfer.read(runner)
    if step.freed:
        runner.zero(step.freed)
    with runner.swapping(step.swaps):
        for transfer in step.loads:
            transfer.write(runner)
        outcomes = _compute(runner, step.chunks) if step.chunks else []
    if step.saves or step.loads:
        runner.finish_copies()
    return outcomes


def _compute(runner: Runner, chunks: Sequence[Chunk]) -> Sequence[Outcome]:
    """Computes the chunks. A batch that fails is split in halves, so only the bad chunk fails."""
    try:
        return runner.step(chunks)
    except DeviceLost:
        raise
    except Exception as error:
        if len(chunks) == 1:
            return [error]
    # The retry is outside the handler, whose traceback would keep the failed step's tensors alive.
    middle, chunks = len(chunks) // 2, [chunk.rewound() for chunk in chunks]
    return [*_compute(runner, chunks[:middle]), *_compute(runner, chunks[middle:])]
