"""A quiet tenant and the gateway's memory, beside slow readers and costly requests."""

import argparse
import asyncio
import gc
import itertools
import math
import statistics
from collections.abc import Awaitable
from pathlib import Path

import psutil
import uvloop

from benchmarks.lib.harness import Targets, milliseconds, serving
from benchmarks.service.flooder import READERS, Target
from benchmarks.service.floods import beside, quiet_tenant
from prefixgate_cli.common.output import print_table
from prefixgate_cli.local.system import LocalSystem

_MODEL = "ibm-granite/granite-4.0-350m"  # Its template loops over `documents`.
_POOL_BLOCKS = 20_000
_MIB = 1 << 20


async def _watch(system: LocalSystem, until: Awaitable[object]) -> tuple[list[float], list[int]]:
    """Sends health checks in a row. Returns the loop's CPU time and the gateway's memory at each.

    A check waits for the event loop's current turn, so each turn lies between two replies.
    """
    gateway = psutil.Process(system.group.children["gateway"].process.pid)
    loop_stats = Path(f"/proc/{gateway.pid}/task/{gateway.pid}/schedstat")
    reader, writer = await asyncio.open_connection("127.0.0.1", system.options.http_port)
    times, sizes, end = [], [], asyncio.ensure_future(until)
    while not end.done():
        writer.write(b"HEAD /health HTTP/1.1\r\nhost: quiet\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        times.append(int(loop_stats.read_text().split()[0]) / 1e9)
        sizes.append(gateway.memory_info().rss)
        await asyncio.sleep(0.002)
    writer.close()
    return [after - before for before, after in itertools.pairwise(times)], sizes


async def measure(system: LocalSystem, only: str, seconds: float) -> Targets:
    quiet = Target("quiet", system.options.grpc_port, system.options.http_port)
    await quiet_tenant(quiet, asyncio.sleep(1))
    rows, growths, failures, least = [], [], 0, math.inf
    longest_turn = 0.0
    for number, name in enumerate(["none", *(name for name in READERS if only in name)]):
        if number:
            calls = asyncio.ensure_future(beside(system, name, f"loud-{number}", seconds))
        else:
            calls = asyncio.ensure_future(quiet_tenant(quiet, asyncio.sleep(seconds)))
        turns, sizes = await _watch(system, calls)
        times, num_failed = calls.result()
        growth = 0.0
        for size in sizes:  # The gateway shrinks after its start, which would hide some growth.
            least = min(least, size)
            growth = max(growth, (size - least) / _MIB)
        growths.append(growth)
        failures += num_failed
        slow = statistics.median(times), max(times), statistics.median(turns), max(turns)
        if "bursts" in name:
            longest_turn = max(longest_turn, *turns)
        rows.append((name, *map(milliseconds, slow), round(growth)))
    print_table(
        ("beside", "median call", "slowest call", "median turn", "longest turn", "MiB more"), rows
    )
    targets = Targets()
    targets.at_most("quiet calls that failed", failures, 0)
    targets.at_most("MiB over the gateway's least memory", max(growths), 100)
    targets.at_most("ms of the longest turn, beside bursts of reading", 1000 * longest_turn, 20)
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of each kind of neighbour")
    parser.add_argument("--only", default="", help="run the neighbours whose names have this text")
    arguments = parser.parse_args()
    names = ["quiet", *(f"loud-{n + 1}" for n in range(len(READERS)))]
    options = {"model": _MODEL, "model_free": True, "kv_blocks": _POOL_BLOCKS}
    with serving({name: {} for name in names}, **options) as system:
        gc.disable()  # A collection in this process would pass for a long turn of the gateway.
        targets = uvloop.run(measure(system, arguments.only, arguments.seconds))
    targets.conclude()


if __name__ == "__main__":
    main()
