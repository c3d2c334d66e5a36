"""What the ledger and tracing cost a model-free system, whose requests are all overhead."""

import argparse
import contextlib
import secrets
import statistics
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import uvloop

from benchmarks.lib.harness import Targets, write_tenants
from benchmarks.lib.pairs import Ratios, median_interval
from benchmarks.lib.sides import Side
from benchmarks.lib.trees import THIS_TREE, Up, tree_at, up
from prefixgate import AdminClient
from prefixgate_cli.tenants.editor import add_admin_key

_TENANTS = [f"bench-{n}" for n in range(100)]  # So each batch has 100 rows.
_ROUND_SECONDS = 2.0  # Each has one batch in it.
_TRACED_ROUNDS = 2  # of each start
_ROUNDS_PER_START = 22  # Two starts of the same code differ a little, for as long as they run.
_COMPARED = [  # Each with the side without it, and the side with it.
    ("the ledger", "plain", "ledger"),
    ("this tree over the commit, both with a ledger", "earlier", "ledger"),
    ("tracing every request", "plain", "traced"),
]


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def _span_sink() -> Iterator[dict[str, str]]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # Sent at once, or they would be sent during another side's round.
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        server.shutdown()


async def _rounds(sides: dict[str, Side]) -> list[dict[str, tuple[float, float]]]:
    channels = {name: grpc.aio.insecure_channel(side.address) for name, side in sides.items()}
    rounds = []
    for number in range(1 + _ROUNDS_PER_START):
        # Each side runs next to the one that it is compared with. A large cost needs few rounds.
        order = ["earlier", "ledger", "plain"] if number > _TRACED_ROUNDS else ["traced", "plain"]
        order = order[:: 1 if number % 2 else -1] if number else [*sides]
        rounds.append(
            {name: await sides[name].round(channels[name], _ROUND_SECONDS) for name in order}
        )
    for channel in channels.values():
        await channel.close()
    return rounds[1:]  # The first fills the caches.


def _sides(
    stack: contextlib.ExitStack, earlier: Path, arguments: argparse.Namespace
) -> dict[str, Side]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    write_tenants(tenants := folder / "tenants.yaml", {name: {} for name in _TENANTS})
    admin_key = add_admin_key(admins := folder / "admins.yaml")
    sink = stack.enter_context(_span_sink())

    def start(tree: Path, file: Path, **variables: str) -> Up:
        return stack.enter_context(up(tree, "--model-free", f"--tenants={file}", **variables))

    def with_ledger(name: str, tree: Path, url: str | None) -> Side:
        system = start(tree, admins, PREFIXGATE_DATABASE_URL=url or f"sqlite:///{folder}/{name}.db")
        with AdminClient(system.address, admin_key) as admin:
            names = [f"{each}-{secrets.token_hex(4)}" for each in _TENANTS]
            keys = [admin.create_key(admin.create_tenant(each).name).secret for each in names]
        return Side(system, keys, arguments.max_tokens)

    return {
        "earlier": with_ledger("earlier", earlier, arguments.earlier_database_url),
        "ledger": with_ledger("ledger", THIS_TREE, arguments.database_url),
        "plain": Side(start(THIS_TREE, tenants), _TENANTS, arguments.max_tokens),
        "traced": Side(start(THIS_TREE, tenants, **sink), _TENANTS, arguments.max_tokens),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the release to compare with")
    parser.add_argument("--database-url", help="one that may be filled; by default, SQLite")
    parser.add_argument("--earlier-database-url", help="another, for the commit")
    parser.add_argument("--max-tokens", type=int, default=1, help="of each answer")
    parser.add_argument("--starts", type=int, default=4)
    arguments = parser.parse_args()
    rounds = []
    with tree_at(arguments.commit) as earlier:
        for _ in range(arguments.starts):
            with contextlib.ExitStack() as stack:
                rounds += uvloop.run(_rounds(_sides(stack, earlier, arguments)))

    table, ratios = Ratios("without", "with"), {}
    for name, without, with_it in _COMPARED:
        pairs = [
            (each[without], each[with_it]) for each in rounds if with_it in each and without in each
        ]
        table.add(f"a request: {name}", [(a[0], b[0]) for a, b in pairs])
        table.add("  of it, the gateway's CPU", [(a[1], b[1]) for a, b in pairs])
        ratios[without, with_it] = sorted(a[0] / b[0] for a, b in pairs)
    table.print()
    targets = Targets()
    for without, other in (("plain", "without one"), ("earlier", "the commit's")):
        low, high = median_interval(rates := ratios[without, "ledger"])
        name = f"rate with the ledger / {other} (95%: {low:.3f} to {high:.3f})"
        targets.at_least(name, statistics.median(rates), 0.95)
    targets.conclude()


if __name__ == "__main__":
    main()
