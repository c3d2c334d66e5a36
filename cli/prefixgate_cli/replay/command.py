"""The command's options and output."""

import contextlib
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.settings.fields import Options, Positive
from prefixgate_cli.common import jsonl
from prefixgate_cli.common.formats import Format
from prefixgate_cli.common.lookalikes import warn_of_lookalikes
from prefixgate_cli.common.options import SnapshotTokens, argument, require
from prefixgate_cli.common.output import percent, print_table, stderr
from prefixgate_cli.local.private_redis import start_redis
from prefixgate_cli.local.processes import ProcessGroup, writing_temporary_files
from prefixgate_cli.replay.reader import read_trace

if TYPE_CHECKING:
    from prefixgate_cli.replay.fleet import Outcome, Shape

_SIZES = {"kv_blocks": "blocks per worker", "store_blocks": "blocks in the store"}
_OPTIONAL_COLUMNS = (
    *("store_blocks", "loaded_tokens", "written_tokens"),
    *("tokens_in_blocks", "tokens_in_snapshots"),
)


class ReplayOptions(Options):
    trace: Path = argument("JSON Lines or one array, gzip or not; - is stdin.")
    kv_blocks: list[Positive] = Field(
        description="Each worker's pool, in the trace's blocks. A list, 10,20,40, gives a curve."
    )
    store_blocks: list[Positive] = Field(
        [], description="A store that all workers share, in the trace's blocks. It may be a list."
    )
    workers: Positive = Field(1, description="How many workers.")
    block_size: Positive | None = Field(
        None,
        description="Tokens in each of the trace's blocks. By default, 16 for Bailian and "
        "RAGPulse, and otherwise 512.",
    )
    snapshot_tokens: SnapshotTokens = None
    routing: Literal["cache-aware", "round-robin", "both"] = Field(
        "both", description="With several workers, how to route."
    )
    tokens_per_second: float = Field(8000, gt=0, description="Each worker's prefill speed.")
    redis_url: str | None = Field(
        None, repr=False, description="A Redis to use. By default, a private one is started."
    )
    plot: Path | None = Field(None, description="Draw the curve into this .png, .svg or .pdf.")
    json_: bool = Field(False, description="Print JSON. Its top level is the first run.")

    @field_validator("kv_blocks", "store_blocks", mode="before")
    @classmethod
    def _split(cls, values: list[str]) -> list[str]:
        return [size for value in values for size in value.split(",")]

    @field_validator("plot")
    @classmethod
    def _check_plot(cls, path: Path) -> Path:
        if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
            raise ValueError("must be a .png, .svg or .pdf file in a folder that exists")
        return path


def replay(options: ReplayOptions) -> None:
    """Find the hit rate of a trace or of agents' sessions, to size a fleet."""
    if options.plot:
        require("plot")
        with writing_temporary_files():  # It needs a folder for its cache. Find out before the run.
            importlib.import_module("matplotlib")
    import uvloop

    from prefixgate_cli.replay import fleet

    with jsonl.rows(options.trace) as lines, contextlib.ExitStack() as stack:
        trace = read_trace((row for _, row in lines), options.trace, options.block_size)
        redis_url = options.redis_url or start_redis(stack.enter_context(ProcessGroup()))
        shapes = _shapes(options, trace.block_size)
        outcomes = uvloop.run(fleet.replay(trace.requests, shapes, redis_url))
    runs = [_describe(outcome) for outcome in outcomes if outcome.prompt_tokens]
    if not runs:
        raise ConfigError(f"{options.trace} is {trace.format}, but has no requests")
    if trace.format is not Format.MOONCAKE:
        stderr.print(f"Read as {trace.format}, in blocks of {trace.block_size} tokens.")
    warn_of_lookalikes(runs[0]["tenants"])
    if options.json_:
        print(json.dumps({**runs[0], "runs": runs}, indent=2))
    else:
        _print(runs)
    if options.plot:
        _plot(runs, options.plot)


def _shapes(options: ReplayOptions, block_size: int) -> list["Shape"]:
    from prefixgate_cli.replay.fleet import Shape

    routings = {"cache-aware": [False], "round-robin": [True], "both": [False, True]}
    speed, snapshot_tokens = options.tokens_per_second, options.snapshot_tokens or 0
    return [
        Shape(size, options.workers, round_robin, block_size, speed, store, snapshot_tokens)
        for round_robin in (routings[options.routing] if options.workers > 1 else [False])
        for store in options.store_blocks or [0]
        for size in options.kv_blocks
    ]


def _describe(outcome: "Outcome") -> dict[str, Any]:
    prompt, cached = outcome.prompt_tokens, outcome.cached_tokens
    run: dict[str, Any] = {
        "kv_blocks": outcome.shape.kv_blocks,
        "block_size": outcome.shape.block_size,
        "workers": outcome.shape.workers,
        "routing": "round-robin" if outcome.shape.round_robin else "cache-aware",
        "prompt_tokens": prompt.total(),
        "cached_tokens": cached.total(),
        "hit_rate": cached.total() / prompt.total(),
        "busiest_over_mean": outcome.imbalance,
        "requests_too_long": outcome.num_too_long,
        "tenants": {t: {"prompt_tokens": prompt[t], "cached_tokens": cached[t]} for t in prompt},
    }
    if outcome.shape.snapshot_tokens:
        run["snapshots"] = outcome.num_snapshots
        run["tokens_in_snapshots"] = outcome.num_snapshots * outcome.shape.snapshot_tokens
        run["tokens_in_blocks"] = outcome.num_blocks * outcome.shape.block_size
    if outcome.shape.store_blocks:
        run["store_blocks"] = outcome.shape.store_blocks
        run["loaded_tokens"] = outcome.loaded_tokens.total()
        run["written_tokens"] = outcome.written_tokens
        for name, tenant in run["tenants"].items():
            tenant["loaded_tokens"] = outcome.loaded_tokens[name]
    return run


def _print(runs: Sequence[dict[str, Any]]) -> None:
    optional = [key for key in _OPTIONAL_COLUMNS if key in runs[0]]
    print_table(
        (
            "blocks",
            "workers",
            "routing",
            "prompt tokens",
            "cached tokens",
            "hit rate",
            "busiest/mean",
            *(key.replace("_", " ") for key in optional),
        ),
        [
            (
                *(run[name] for name in ("kv_blocks", "workers", "routing")),
                *(run["prompt_tokens"], run["cached_tokens"]),
                f"{run['hit_rate']:.1%}",
                f"{run['busiest_over_mean']:.2f}",
                *(run[key] for key in optional),
            )
            for run in runs
        ],
    )
    if len(tenants := runs[0]["tenants"]) > 1:
        largest = sorted(tenants, key=lambda name: -tenants[name]["prompt_tokens"])[:20]
        print_table(
            ("tenant", "prompt tokens", *(f"run {n}" for n in range(1, len(runs) + 1))),
            [
                (
                    name,
                    tenants[name]["prompt_tokens"],
                    *(
                        percent(
                            run["tenants"][name]["cached_tokens"], tenants[name]["prompt_tokens"]
                        )
                        for run in runs
                    ),
                )
                for name in largest
            ],
            "Hit rates of the largest tenants",
        )
    for run in runs:
        if count := run["requests_too_long"]:
            stderr.print(
                f"{count} requests do not fit {run['kv_blocks']} blocks, and count as misses."
            )


def _plot(runs: Sequence[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    across, apart = "kv_blocks", "store_blocks"
    if len({run.get(apart) for run in runs}) > 1:
        across, apart = apart, across
    curves: dict[str, list[tuple[int, float]]] = {}
    for run in runs:
        label = run["routing"] + (f", {run[apart]:,} {_SIZES[apart]}" if apart in run else "")
        curves.setdefault(label, []).append((run[across], 100 * run["hit_rate"]))
    for label, points in curves.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=label)
    axes.set(xscale="log", xlabel=_SIZES[across], ylabel="hit rate, % of prompt tokens")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
