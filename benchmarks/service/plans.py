"""What limits, budgets and prices together cost a model-free system with 10,000 tenants.

Both sides have a ledger. The tenants call in turn, so that no two requests in a batch share a row
of the ledger or a window in Redis. That is the costliest case.
"""

import argparse
import contextlib
import itertools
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
_BLOCKS_PER_TENANT = 24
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
Pairs = list[tuple[Round, Round]]  # without plans, and with them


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
    return Side(stack.enter_context(up(THIS_TREE, *flags)), names, max_tokens=1)


async def _usage(channel: grpc.aio.Channel) -> UsageRow:
    """Reads a tenant's usage. That writes the last batch, so it counts in its own round."""
    metadata = [("authorization", "Bearer bench-0")]
    reply = await AdminServiceStub(channel).GetUsage(GetUsageRequest(), metadata=metadata)
    row: UsageRow = reply.rows[0]
    return row


async def _rounds(sides: list[Side], arguments: argparse.Namespace) -> dict[int, Pairs]:
    """Returns pairs of rounds for each length of answer."""
    channels = [grpc.aio.insecure_channel(side.address) for side in sides]

    async def run(n: int, max_tokens: int) -> Round:
        sides[n].request.max_tokens = max_tokens
        return await sides[n].round(channels[n], _ROUND_SECONDS, partial(_usage, channels[n]))

    while min(side.num_sent for side in sides) < arguments.tenants:  # These fill the caches.
        await run(0, 1), await run(1, 1)
    pairs: dict[int, Pairs] = {length: [] for length in arguments.max_tokens}
    for number, length in itertools.product(range(arguments.rounds), pairs):
        times = {n: await run(n, length) for n in ((0, 1) if number % 2 else (1, 0))}
        pairs[length].append((times[0], times[1]))
    assert [(await _usage(channel)).cost != "0" for channel in channels] == [False, True]
    for channel in channels:
        await channel.close()
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=10_000)
    parser.add_argument("--max-tokens", type=int, nargs="+", default=[1, 64], help="of an answer")
    parser.add_argument("--starts", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=24, help="pairs for each length and start")
    arguments = parser.parse_args()
    starts = []
    for _ in range(arguments.starts):  # Two starts of the same code differ a little.
        with contextlib.ExitStack() as stack:
            sides = [_start(stack, is_sold, arguments) for is_sold in (False, True)]
            starts.append(uvloop.run(_rounds(sides, arguments)))

    table, targets = Ratios("without", "with"), Targets()
    for length in arguments.max_tokens:
        pairs = [pair for start in starts for pair in start[length]]
        table.add(f"a request, max_tokens {length}", [(a[0], b[0]) for a, b in pairs])
        table.add("  of it, the gateway's CPU", [(a[1], b[1]) for a, b in pairs])
        low, high = median_interval(rates := sorted(a[0] / b[0] for a, b in pairs))
        name = f"rate with / without, max_tokens {length} (95%: {low:.3f} to {high:.3f})"
        targets.at_least(name, statistics.median(rates), 0.95)
    table.print()
    targets.conclude()


if __name__ == "__main__":
    main()
