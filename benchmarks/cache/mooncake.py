"""Routing, eviction and snapshots on Mooncake's conversation trace, through `replay`'s code."""

import argparse
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.lib.harness import Targets
from prefixgate_cli.common import jsonl
from prefixgate_cli.common.output import print_table
from prefixgate_cli.local.private_redis import start_redis
from prefixgate_cli.local.processes import ProcessGroup
from prefixgate_cli.replay.fleet import Outcome, Shape, replay
from prefixgate_cli.replay.trace import Row, parse_row

_FLOOD_FACTOR = 10
_NUM_TENANTS = 20
_ROOMY_BLOCKS = 300_000
_SNAPSHOT_TOKENS = 1600


def run(rows: Iterable[Row], *shapes: Shape) -> list[Outcome]:
    with ProcessGroup() as group:
        return uvloop.run(replay(rows, shapes, start_redis(group)))


def with_flood(rows: list[Row]) -> Iterator[Row]:
    """After each row, ten of the same length that share nothing."""
    ids = itertools.count()
    for row in rows:
        yield row
        for _ in range(_FLOOD_FACTOR):
            yield row._replace(tenant="flood", block_ids=[next(ids) for _ in row.block_ids])


def split(rows: list[Row]) -> list[Row]:
    """Gives each conversation to a tenant, the nth with a chance proportional to 1/n.

    Nearly all rows begin with the same block, so a conversation is known by its first two.
    """
    names = [f"t{n}" for n in range(1, _NUM_TENANTS + 1)]
    weights = [1 / n for n in range(1, _NUM_TENANTS + 1)]
    return [
        row._replace(tenant=random.Random(str(row.block_ids[:2])).choices(names, weights)[0])
        for row in rows
    ]


def as_one_tenant(rows: list[Row]) -> list[Row]:
    """The tenants still share no block, but compete in one LRU order."""
    return [
        row._replace(
            tenant="all", block_ids=[each * 100 + int(row.tenant[1:]) for each in row.block_ids]
        )
        for row in rows
    ]


def routing(rows: list[Row], targets: Targets) -> None:
    outcomes = run(rows, Shape(30_000), Shape(3750, 8), Shape(3750, 8, round_robin=True))
    pooled, aware, _ = (outcome.cached_tokens.total() for outcome in outcomes)
    names = ("one pool of 30,000", "8 x 3,750, cache-aware", "8 x 3,750, round robin")
    print_table(
        ("fleet", "cached tokens", "of one pool", "busiest / mean"),
        [
            (name, hits := o.cached_tokens.total(), f"{hits / pooled:.1%}", f"{o.imbalance:.2f}")
            for name, o in zip(names, outcomes, strict=True)
        ],
    )
    targets.at_least("8 workers' hits / one pool's", aware / pooled, 0.95)
    targets.at_most("busiest worker's work / mean", outcomes[1].imbalance, 1.25)


def flood(rows: list[Row], targets: Targets) -> None:
    [alone], [beside] = run(rows, Shape(10_000)), run(with_flood(rows), Shape(20_000))
    hits = [outcome.cached_tokens[rows[0].tenant] for outcome in (alone, beside)]
    print_table(("alone in 10,000 blocks", "beside the flood in 20,000"), [hits])
    targets.at_least("hits beside a flood / alone", hits[1] / hits[0], 0.98)


def zipf(rows: list[Row], targets: Targets) -> None:
    rows = split(rows)
    [shares], [lru] = run(rows, Shape(20_000)), run(as_one_tenant(rows), Shape(20_000))
    hits = [outcome.cached_tokens.total() for outcome in (shares, lru)]
    print_table(("20 tenants with shares", "global LRU"), [hits])
    targets.at_least("hits with shares / global LRU", hits[0] / hits[1], 0.97)


def snapshots(rows: list[Row], targets: Targets) -> None:
    roomy = Shape(_ROOMY_BLOCKS)
    dense, hybrid = run(rows, roomy, replace(roomy, snapshot_tokens=_SNAPSHOT_TOKENS))
    offered, hits = (outcome.cached_tokens.total() for outcome in (dense, hybrid))
    in_blocks, in_snapshots = (
        hybrid.num_blocks * roomy.block_size,
        hybrid.num_snapshots * _SNAPSHOT_TOKENS,
    )
    # So the dense model holds the same blocks.
    assert hybrid.num_blocks == len({each for row in rows for each in row.block_ids}), "it evicted"
    print_table(
        ("offered hits", "hits at snapshots", "tokens in blocks", "tokens in snapshots"),
        [(offered, hits, in_blocks, in_snapshots)],
    )
    targets.at_least("hits at snapshots / offered", hits / offered, 0.95)
    targets.at_most("memory in snapshots / in blocks", in_snapshots / in_blocks, 0.25)


def main() -> None:
    parts = {part.__name__: part for part in (routing, flood, zipf, snapshots)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="conversation_trace.jsonl")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()

    with jsonl.rows(arguments.trace) as lines:
        rows = [parse_row(row, Shape(0).block_size) for _, row in lines]
    targets = Targets()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](rows, targets)
    targets.conclude()


if __name__ == "__main__":
    main()
