"""How long a new key and a revocation take to reach another gateway, among many tenants."""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from benchmarks.harness import Targets, milliseconds
from benchmarks.trees import THIS_TREE, up
from prefixgate import AdminClient, Client, Error
from prefixgate_cli.output import print_table
from prefixgate_cli.tenants_editor import add_admin_key

_TRIALS = 50
_MOST_SECONDS = 2.0


def _works(client: Client) -> bool:
    try:
        return bool(client.models())
    except Error as error:
        if error.code != grpc.StatusCode.UNAUTHENTICATED:
            raise
        return False


def _seconds_until(client: Client, *, works: bool) -> float:
    started = time.perf_counter()
    while _works(client) != works:
        time.sleep(0.01)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=10_000)
    parser.add_argument("--database-url", help="one that may be filled; by default, SQLite")
    arguments = parser.parse_args()
    names = [f"bench-{n}" for n in range(arguments.tenants)]
    times: dict[str, list[float]] = {"a new key works": [], "a revoked key stops": []}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        admin_key = add_admin_key(folder / "tenants.yaml")
        url = arguments.database_url or f"sqlite:///{folder}/keys.db"
        flags = "--model-free", f"--tenants={folder}/tenants.yaml"
        here, there = (
            stack.enter_context(up(THIS_TREE, *flags, PREFIXGATE_DATABASE_URL=url))
            for _ in range(2)
        )
        admin = stack.enter_context(AdminClient(here.address, admin_key))
        started = time.perf_counter()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda name: admin.create_key(admin.create_tenant(name).name), names))
        rate = len(names) / (time.perf_counter() - started)
        for name in random.choices(names, k=_TRIALS):
            time.sleep(random.random())  # So that changes fall anywhere between two polls.
            key = admin.create_key(name)
            with Client(there.address, key.secret) as client:
                times["a new key works"].append(_seconds_until(client, works=True))
                time.sleep(random.random())
                admin.revoke_key(name, key.id)
                times["a revoked key stops"].append(_seconds_until(client, works=False))

    rows = [(n, *map(milliseconds, (statistics.median(t), max(t)))) for n, t in times.items()]
    title = f"{len(names):,} tenants, made with their keys at {rate:.0f} a second"
    print_table(("on the other gateway", "median", f"longest of {_TRIALS}"), rows, title)
    targets = Targets()
    for name, seconds in times.items():
        targets.at_most(f"{name}: longest / {_MOST_SECONDS:g} s", max(seconds) / _MOST_SECONDS, 1)
    targets.conclude()


if __name__ == "__main__":
    main()
