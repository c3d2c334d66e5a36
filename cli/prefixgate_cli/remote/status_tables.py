"""Prints the report of `prefixgate status`, in tables that are narrow enough for 80 columns."""

from collections.abc import Callable, Sequence
from typing import Any

from prefixgate_cli.common.output import percent, print_table, printable, stderr, stdout

Fields = dict[str, Any]

_SPACE = ("held", "pinned", "share", "reserved")


def print_report(report: Fields) -> None:
    _print_hit_rates(report["tenants"])
    _print_misses(report["tenants"])
    _print_space(report["tenants"])
    if "workers" in report:
        _print_versions(report)
        _print_workers(report["workers"])
    if pending := report.get("pending_erasures"):
        print_table(
            ("tenant", "id", "cause"),
            [
                (p["tenant"], p["tenant_id"] or "-", p["problem"] or "not tried yet")
                for p in pending
            ],
            "Pending erasures",
        )
    if index := report.get("index"):
        counts = {name.replace("_", " "): n for name, n in index.items() if name != "clean"}
        print_table(
            [*counts], [[*counts.values()]], f"Index: {'' if index['clean'] else 'not '}clean"
        )


def _print_hit_rates(tenants: Sequence[Fields]) -> None:
    def figures(part: Fields) -> list[object]:
        recent = percent(part["recent_cached_tokens"], part["recent_prompt_tokens"])
        tokens = part["prompt_tokens"]
        return [recent, percent(part["cached_tokens"], tokens), tokens]

    rows, num_left_out = _tenant_rows(tenants, figures, lambda part: part["prompt_tokens"])
    if rows:
        print_table(("tenant", "last 15 min", "lifetime", "prompt tokens"), rows, "Hit rates")
    _say_left_out(num_left_out, "with no requests")


def _print_misses(tenants: Sequence[Fields]) -> None:
    rows = [
        (
            *(tenant["tenant"], misses["reason"], misses["requests"], misses["missed_tokens"]),
            percent(misses["missed_tokens"], tenant["recent_prompt_tokens"]),
        )
        for tenant in tenants
        for misses in tenant["recent_misses"]
    ]
    if rows:
        header = ("tenant", "miss reason", "requests", "missed tokens", "hits lost")
        print_table(header, rows, "Misses in the last 15 minutes, the costliest first")


def _print_space(tenants: Sequence[Fields]) -> None:
    def figures(part: Fields) -> list[object]:
        return [part[f"{name}_tokens"] for name in _SPACE]

    # An idle tenant has a share too, so a share alone does not earn a row.
    rows, num_left_out = _tenant_rows(
        tenants, figures, lambda part: part["held_tokens"] + part["reserved_tokens"]
    )
    if rows:
        print_table(("tenant", *_SPACE), rows, "Cache space, in tokens")
    _say_left_out(num_left_out, "with nothing held or reserved")


def _tenant_rows(
    tenants: Sequence[Fields],
    figures: Callable[[Fields], list[object]],
    use: Callable[[Fields], int],
) -> tuple[list[list[object]], int]:
    """Returns the rows of the tenants whose `use` is above 0, and how many others there are.

    With several models, a row for each model that a tenant uses follows the tenant's own.
    A tenant that is alone in the report always has a row.
    """
    shown = [tenant for tenant in tenants if use(tenant) or len(tenants) == 1]
    rows = []
    for tenant in shown:
        rows.append([tenant["tenant"], *figures(tenant)])
        if len(tenant["models"]) > 1:
            rows += [
                [f"  {each['model']}", *figures(each)] for each in filter(use, tenant["models"])
            ]
    return rows, len(tenants) - len(shown)


def _say_left_out(count: int, which: str) -> None:
    if count:
        stdout.print(f"Not shown: {count:,} {'tenant' if count == 1 else 'tenants'} {which}.\n")


def _print_versions(report: Fields) -> None:
    services = [
        ("gateway", report["gateway"]),
        *(("cache service", each) for each in report["cache_services"]),
        *(("worker", each) for each in report["workers"]),
    ]
    print_table(
        ("service", "address", "version"),
        [(kind, each["address"], each["version"] or "unknown") for kind, each in services],
        "Versions",
    )
    for each in report["cache_services"]:
        if each["problem"]:
            problem = f"the cache service at {each['address']} did not answer ({each['problem']})"
            stderr.print("warning:", printable(problem))


def _print_workers(workers: Sequence[Fields]) -> None:
    """Prints a table of each model's workers, and then why any worker is not serving."""
    reporting = [each for each in workers if each["total_blocks"] or not _problem(each)]
    for model in sorted({each["model"] for each in reporting}):
        print_table(
            ("worker", "address", "blocks used", "running", "waiting", "load"),
            [_worker_row(each) for each in reporting if each["model"] == model],
            f"Workers of {printable(model) or 'no model'}",
        )
    if rows := [(each["address"], _problem(each)) for each in workers if _problem(each)]:
        print_table(("address", "problem"), rows, "Workers with a problem")


def _worker_row(worker: Fields) -> list[object]:
    total = worker["total_blocks"]
    return [
        *(worker["worker_id"], worker["address"], percent(total - worker["free_blocks"], total)),
        *(worker["running_requests"], worker["waiting_requests"], worker["load_tokens"]),
    ]


def _problem(worker: Fields) -> str:
    return str(worker["problem"] or ("did not answer" if worker["missing"] else ""))
