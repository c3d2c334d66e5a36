"""What limits, budgets and prices together cost a model-free system with 10,000 tenants.

Both sides have a ledger. The tenants call in turn, so that no two requests in a batch share a row
of the ledger or a window in Redis. That is the costliest case.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import uvloop

from benchmarks.lib.harness import Targets, write_tenants
from benchmarks.lib.pairs import Ratios, median_interval
from benchmarks.lib.sides import Side
from benchmarks.lib.trees import THIS_TREE, up
from prefixgate.v1.admin_pb2 import GetUsageRequest, UsageRow
from prefixgate.v1.admin_pb2_grpc import AdminServiceStub

_ROUND_SECONDS = 2.0  # Each has one batch of usage in it.
_BLOCKS_PER_TENANT = 20
_OFFER = {
    "prices": {"free": {"input": "0.20", "cached_input": "0.02", "output": "0.80"}},
    "plans": {
        "pro": {
            "models": ["free"],
            "requests_per_minute": 10_000,
            "tokens_per_minute": 10_000_000,
            "max_concurrent_requests": 50,
            "max_output_tokens": 4096,
            "monthly_budget": 500,
        }
    },
}

Round = tuple[float, float]


def _start(stack: contextlib.ExitStack, is_sold: bool, arguments: argparse.Namespace) -> Side:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    names = [f"bench-{n}" for n in range(arguments.tenants)]
    own: dict[str, Any] = {"plan": "pro"} if is_sold else {}
    write_tenants(file := folder / "tenants.yaml", dict.fromkeys(names, own))
    if is_sold:
        file.write_text(json.dumps(json.loads(file.read_text()) | _OFFER))
    flags = [
        "--model-free",
        "--model-name=free",
        f"--tenants={file}",
        f"--state-dir={folder}/state",
    ]
    flags.append(f"--kv-blocks={_BLOCKS_PER_TENANT * len(names)}")
    return Side(stack.enter_context(up(THIS_TREE, *flags)), names, arguments.max_tokens)


async def _usage(channel: grpc.aio.Channel) -> UsageRow:
    """Reads a tenant's usage. That writes the last batch, so it counts in its own round."""
    metadata = [("authorization", "Bearer bench-0")]
    reply = await AdminServiceStub(channel).GetUsage(GetUsageRequest(), metadata=metadata)
    row: UsageRow = reply.rows[0]
    return row


async def _rounds(sides: list[Side], arguments: argparse.Namespace) -> list[tuple[Round, Round]]:
    """Returns pairs of rounds: without plans, and with them."""
    channels = [grpc.aio.insecure_channel(side.address) for side in sides]

    async def run(n: int) -> Round:
        return await sides[n].round(channels[n], _ROUND_SECONDS, partial(_usage, channels[n]))

    while min(side.num_sent for side in sides) < arguments.tenants:  # These fill the caches.
        await run(0), await run(1)
    pairs = []
    for number in range(arguments.rounds):
        times = {n: await run(n) for n in ((0, 1) if number % 2 else (1, 0))}
        pairs.append((times[0], times[1]))
    assert [(await _usage(channel)).cost != "0" for channel in channels] == [False, True]
    for channel in channels:
        await channel.close()
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=10_000)
    parser.add_argument("--max-tokens", type=int, default=1, help="of each answer")
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=24, help="pairs, after each start")
    arguments = parser.parse_args()
    table, pairs = Ratios("without", "with"), []
    for start in range(arguments.starts):  # Two starts of the same code differ a little.
        with contextlib.ExitStack() as stack:
            sides = [_start(stack, is_sold, arguments) for is_sold in (False, True)]
            pairs += (own := uvloop.run(_rounds(sides, arguments)))
            table.add(f"a request, after start {1 + start}", [(a[0], b[0]) for a, b in own])

    table.add("a request", [(a[0], b[0]) for a, b in pairs])
    table.add("  of it, the gateway's CPU", [(a[1], b[1]) for a, b in pairs])
    table.print()
    low, high = median_interval(rates := sorted(a[0] / b[0] for a, b in pairs))
    targets = Targets()
    name = f"rate with them / without (95%: {low:.3f} to {high:.3f})"
    targets.at_least(name, statistics.median(rates), 0.95)
    targets.conclude()


if __name__ == "__main__":
    main()
