"""A first token from the store against a cold one, after vLLM and its worker have restarted."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.lib.harness import (
    NEW_TOKENS,
    SHARED_TOKENS,
    Targets,
    Timing,
    fresh_tokens,
    milliseconds,
    serving,
    timed,
)
from benchmarks.lib.stores import STORES, empty_store
from benchmarks.vllm.servers import server
from prefixgate import Client
from prefixgate_cli.common.output import print_table

_ANSWER_TOKENS = 8


def restarts(store: str, state: Path, rounds: int) -> list[tuple[Timing, Timing]]:
    """Returns each prompt's cold request, and its first request after the next restart."""
    prompts = [fresh_tokens(SHARED_TOKENS + NEW_TOKENS) for _ in range(rounds)]
    cold: list[Timing] = []
    loaded: list[Timing] = []
    options = {"kv_store": store, "state_dir": state, "speculative_tokens": None}
    for n in range(rounds + 1):
        with (
            server(plugin=True) as url,
            serving({"a": {}}, vllm_url=url, **options) as system,
            Client(system.address, "a") as client,
        ):
            if n:
                loaded.append(timed(client, prompts[n - 1], _ANSWER_TOKENS))
            if n < rounds:
                cold.append(timed(client, prompts[n], _ANSWER_TOKENS))
            system.drain()  # The worker finishes its writes.
    return [*zip(cold, loaded, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append", help="By default, each.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    rows, targets = [], Targets()
    for kind in arguments.store or STORES:
        with empty_store(kind) as store, tempfile.TemporaryDirectory() as state:
            pairs = restarts(store, Path(state), arguments.rounds)
        for cold, again in pairs:
            assert (cold.cached_tokens, again.loaded_tokens) == (0, SHARED_TOKENS), again
            assert again.token_ids == cold.token_ids
        medians = [statistics.median(pair[n].first_token for pair in pairs) for n in (0, 1)]
        slowest = max(again.first_token for _, again in pairs)
        rows.append((kind, *map(milliseconds, (*medians, slowest))))
        targets.at_least(f"{kind}: cold / loaded", medians[0] / medians[1], 8)
    print_table(("first token", "cold, median", "loaded, median", "loaded, slowest"), rows)
    targets.conclude()


if __name__ == "__main__":
    main()
