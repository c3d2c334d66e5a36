"""Lists the states that a step reads and writes, in the form that every backend's kernels take."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from prefixgate_worker.model.batch import Batch, end_of
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.recurrent_layers import RecurrentLayer
from prefixgate_worker.runner import Chunk, StateTable

ZEROS = -1  # in place of a source's table


class ChunkPlan(NamedTuple):
    first_row: int
    source: int  # where its table starts in `StatePlan.pages`, or ZEROS
    first_stop: int  # in `StatePlan.stops`, like the next
    end_stop: int


class StopPlan(NamedTuple):
    end_row: int  # The state is written after the row before this one.
    target: int  # where its table starts in `StatePlan.pages`


class StatePlan(NamedTuple):
    chunks: list[ChunkPlan]
    stops: list[StopPlan]
    pages: list[int]  # the states' tables, one after another


def plan_states(batch: Batch, memory: KVMemory) -> StatePlan:
    """Raises for a table that would take a kernel outside the memory or the batch."""
    plan, num_pages = StatePlan([], [], []), memory.layout.state_shape.state_pages

    def add_table(pages: Sequence[int]) -> int:
        if len(pages) != num_pages:
            raise ValueError(f"a state needs {num_pages} pages, not {len(pages)}")
        plan.pages.extend(pages)
        return len(plan.pages) - num_pages

    for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=False):
        state, first_stop = _checked_state(chunk), len(plan.stops)
        source = add_table(state.source) if chunk.start else ZEROS
        for position, pages in state.stops:
            plan.stops.append(StopPlan(first_row + position - chunk.start, add_table(pages)))
        plan.chunks.append(ChunkPlan(first_row, source, first_stop, len(plan.stops)))
    if not 0 <= min(plan.pages) <= max(plan.pages) < memory.num_blocks:
        raise IndexError(f"a page lies outside the KV memory of {memory.num_blocks} blocks")
    return plan


def check_inside(layer: RecurrentLayer, memory: KVMemory) -> None:
    """Raises if a kernel would look for the layer's state beyond the end of a table."""
    if not 0 <= layer.offset <= memory.state_floats - layer.state_floats:
        raise IndexError(f"a layer lies outside the state of {memory.state_floats} floats")


def _checked_state(chunk: Chunk) -> StateTable:
    if chunk.state is None:
        raise ValueError("the model keeps a recurrent state, but a chunk has none")
    positions = [chunk.start, *(stop.position for stop in chunk.state.stops)]
    if positions[-1] != end_of(chunk) or any(a >= b for a, b in pairwise(positions)):
        raise ValueError(
            f"stops at {positions[1:]} do not lead from {chunk.start} to {end_of(chunk)}"
        )
    return chunk.state
