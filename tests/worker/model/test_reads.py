"""How the CPU path divides a step's attention."""

import random
from collections import defaultdict

import pytest

from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.cpu.reads import MAX_READ_TOKENS, Read, is_run, plan_reads
from prefixgate_worker.runner import Chunk
from tests.support.reference import Reference
from tests.worker.model.driver import (
    Request,
    assert_answers_match,
    poisoned_runner,
    random_tokens,
    run,
)


def plan_of(*chunks):
    return plan_reads(Batch.of([Chunk([0] * n, start, b, None) for start, n, b in chunks], 16), 16)


def slots_of(blocks, count, block_size):
    return [blocks[p // block_size] * block_size + p % block_size for p in range(count)]


def test_a_shared_prefix_is_read_once_for_all_its_rows():
    prefix = list(range(100, 200))
    plan = plan_of((1605, 1, [*prefix, 7]), (3, 1, [500]), (1600, 20, [*prefix, 9, 3]))
    assert plan.earlier == [Read(range(1, 22), prefix, 1600)]
    assert [read.blocks for read in plan.own] == [[500], [7], [9, 3]]


def test_nested_prefixes_are_each_read_once():
    system, chat = list(range(20)), list(range(40, 60))
    tables = [[*system, *chat, 90], [*system, 91], [*system, *chat, 92]]
    plan = plan_of(*[((len(table) - 1) * 16, 1, table) for table in tables])
    assert plan.earlier == [Read(range(3), system, 320), Read(range(1, 3), chat, 320)]


def test_long_runs_are_read_in_place_and_the_rest_together():
    plan = plan_of((16 * 43, 1, [*range(20), 77, 70, *range(30, 50), 99, 60]))
    assert [is_run(read.blocks) for read in plan.earlier] == [True, True]
    assert plan.own == [Read(range(1), [77, 70, 99, 60], 49)]


@pytest.mark.parametrize("block_size", [1, 7, 16, 300])
def test_every_row_reads_exactly_its_context(block_size):
    rng = random.Random(block_size)
    for _ in range(40):
        chunks, next_block = [Chunk([0], 0, [0], None)], 1
        for _ in range(rng.randint(1, 6)):
            parent = rng.choice(chunks)
            full = parent.start // block_size
            blocks = list(parent.blocks[: rng.choice([full, rng.randint(0, full)])])
            start = len(blocks) * block_size + rng.choice([0, 5, 150, 4500])
            length = rng.choice([1, 1, 16, 200])
            while len(blocks) * block_size < start + length:
                count = rng.choice([1, 2, -(-140 // block_size), 3000 // block_size])
                blocks += range(next_block, next_block + count)
                next_block += count + rng.randint(0, 1)
            chunks.append(Chunk([0] * length, start, blocks, None))
        batch = Batch.of(rng.sample(chunks, len(chunks)), block_size)
        plan, earlier = plan_reads(batch, block_size), defaultdict(list)
        for read in plan.earlier:
            assert read.num_tokens < MAX_READ_TOKENS + block_size
            for row in set(read.rows) & set(batch.first_rows):
                earlier[row] += slots_of(read.blocks, read.num_tokens, block_size)
        for chunk, own in zip(batch.chunks, plan.own, strict=True):
            length, own_slots = len(own.rows), slots_of(own.blocks, own.num_tokens, block_size)
            context = slots_of(chunk.blocks, chunk.start + len(chunk.token_ids), block_size)
            assert own_slots[-length:] == context[chunk.start :]
            assert sorted(earlier[own.rows.start] + own_slots) == sorted(context)


@pytest.mark.parametrize("fragmented", [False, True])
def test_a_context_longer_than_one_read_matches_transformers(folder_of, fragmented):
    blocks = random.Random(0).sample(range(256), 256) if fragmented else range(256)
    request = Request(random_tokens(4000), blocks)
    run(poisoned_runner(folder_of("llama3")), request, chunk_tokens=250)
    assert_answers_match(Reference(folder_of("llama3")), [request])
