"""Times the three services under load, with the worker's default device, dtype and pool."""

import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.lib.harness import NEW_TOKENS, Timing, serving, timed
from benchmarks.model.gpu.sizes import Size, write_checkpoint
from benchmarks.model.gpu.steps import free_the_card
from benchmarks.model.gpu.timing import ms, print_markdown
from prefixgate import Client
from prefixgate_cli.local.system import LocalSystem

_SAMPLES = 5
_REQUESTS_PER_CALLER = 3
_NUM_PREFIXES = 4


def report(size: Size) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        (model := Path(temporary, "model")).mkdir()
        (store := Path(temporary, "store")).mkdir()
        write_checkpoint(size.served, model)
        free_the_card()
        tiers = {"kv_host_bytes": "1GiB", "kv_store": str(store), "kv_store_bytes": "4GiB"}
        setups: dict[str, dict[str, Any]] = {
            "Default": {},
            "Both tiers": tiers,
            "`--exact`, drafts": {"exact": True, "speculative_tokens": 7},
            "transformers decoder": {"decoder": "transformers"},
        }
        columns = [_measure(size, model, options) for options in setups.values()]
    rows = ([name, *(column[name] for column in columns)] for name in columns[0])
    print_markdown(["Through the gateway", *setups], rows)


def _measure(size: Size, model: Path, options: dict[str, Any]) -> dict[str, str]:
    def fresh(count: int) -> list[int]:
        return random.choices(range(3, size.served.vocab_size), k=count)

    started = time.perf_counter()
    with (
        serving({"a": {}, "b": {}}, model=str(model), **options) as system,
        Client(system.address, "a") as a,
        Client(system.address, "b") as b,
        ThreadPoolExecutor(size.callers) as callers,
    ):
        start_seconds = time.perf_counter() - started
        loaded = next(each for each in _checked_log(system) if "pool_gib" in each)
        prefixes = [fresh(size.prefix) for _ in range(_SAMPLES)]

        def call(number: int) -> Timing:
            prompt = prefixes[number // 2 % _NUM_PREFIXES] + fresh(NEW_TOKENS)
            return timed([a, b][number % 2], prompt, size.answer_tokens)

        cold = [timed(a, prefix + fresh(NEW_TOKENS)) for prefix in prefixes]
        warm = [timed(a, prefix + fresh(NEW_TOKENS)) for prefix in prefixes]
        assert [each.cached_tokens for each in warm] == [size.prefix] * _SAMPLES
        list(callers.map(call, range(size.callers)))  # The first such steps may compile kernels.
        started = time.perf_counter()
        load = list(callers.map(call, range(size.callers * _REQUESTS_PER_CALLER)))
        load_seconds = time.perf_counter() - started
        assert all(len(each.token_ids) == size.answer_tokens for each in load)
        _checked_log(system)
    waits = statistics.quantiles([each.first_token for each in load], n=20, method="inclusive")
    return {
        "Device and attention": f"{loaded['device']}, {loaded['attention']}",
        "Start, in s": f"{start_seconds:.0f}",
        "Pool, in GiB": f"{loaded['pool_gib']:.1f}",
        "Cold first token, in ms": ms(statistics.median(each.first_token for each in cold)),
        "Warm first token, in ms": ms(statistics.median(each.first_token for each in warm)),
        f"{size.callers} callers: tokens a second": (
            f"{len(load) * size.answer_tokens / load_seconds:,.0f}"
        ),
        f"{size.callers} callers: 95th percentile of first tokens, in ms": ms(waits[-1]),
    }


def _checked_log(system: LocalSystem) -> list[dict[str, Any]]:
    """Returns the worker's latest records. Raises if one is an error, such as a fallback."""
    lines = [line for line in list(system.group.children["worker-1"].output) if line[:1] == "{"]
    records: list[dict[str, Any]] = [*map(json.loads, lines)]
    if errors := [each for each in records if each.get("level") == "error"]:
        raise RuntimeError(f"the worker logged {errors}")
    return records
