"""`prefixgate audit`: can one tenant tell, by timing, what another has sent?"""

import contextlib
import json
import math
import random
import secrets
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import Field
from rich.progress import track

from prefixgate import Client, Error
from prefixgate_cli.output import print_table, stderr, stdout
from prefixgate_cli.remote import ApiKey, RemoteModelOptions

CONFIDENCE = 0.999  # High, so that an audit run every night does not cry wolf.
EXIT_CODES = {"pass": 0, "leak": 3, "inconclusive": 4}
_ARMS = ("own", "other", "cold")
_WORDS = (
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "on",
    "at",
    "it",
    "as",
    "be",
    "we",
    "or",
    "an",
    "by",
)
_BARS = " ▁▂▃▄▅▆▇█"
_NUM_BINS = 24
_TIMEOUT_SECONDS = 300
_VERDICTS = {
    "pass": "the tenant's own prefix is faster, and the other tenant's cannot be told from cold.",
    "leak": "the other tenant's prefix can be told from a cold one.",
    "inconclusive": "even the tenant's own prefix is no faster. Raise --words or --rounds.",
}


class AuditOptions(RemoteModelOptions):
    other_api_key: ApiKey = Field(repr=False, description="A key of another tenant.")
    rounds: int = Field(40, ge=10, description="Samples in each arm.")
    words: int = Field(256, ge=1, description="Length of each prefix, about a token a word.")
    json_: bool = Field(False, description="Print JSON.")


class Probe(NamedTuple):
    seconds: float
    cached_tokens: int


def audit(options: AuditOptions) -> None:
    """Test the timing isolation of two tenants, on a deployment that you own.

    Exits with 0 for a pass, 3 for a leak and 4 if inconclusive.
    """
    scope = f"audit-{secrets.token_hex(8)}"  # So that cleaning up erases nothing else.
    with options.client() as prober, options.client(options.other_api_key) as other:
        try:
            probes = _measure(prober, other, scope, options)
        finally:
            for client in (prober, other):
                with contextlib.suppress(Error):
                    client.purge(scope, timeout=10)
    report = judge(probes)
    if options.json_:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    raise SystemExit(EXIT_CODES[report["result"]])


def auc(arm: Sequence[float], cold: Sequence[float]) -> tuple[float, float, float]:
    """Returns the chance that a sample of `arm` is faster than a cold one, and its interval.

    The width is that of the Mann-Whitney test, so the interval holds 0.5 when that test would
    find no difference.
    """
    n, m = len(arm), len(cold)
    value = sum((a < c) + (a == c) / 2 for a in arm for c in cold) / (n * m)
    z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    margin = z * math.sqrt((n + m + 1) / (12 * n * m))
    return value, max(0.0, value - margin), min(1.0, value + margin)


def judge(probes: dict[str, list[Probe]]) -> dict[str, Any]:
    times = {arm: [probe.seconds for probe in probes[arm]] for arm in _ARMS}
    every = [seconds for arm in _ARMS for seconds in times[arm]]
    low, span = min(every), math.log(max(every) / min(every)) or 1
    arms: dict[str, dict[str, Any]] = {}
    for arm in _ARMS:
        bins = [int(math.log(seconds / low) / span * (_NUM_BINS - 1)) for seconds in times[arm]]
        arms[arm] = {
            "median_ms": statistics.median(times[arm]) * 1000,
            "hits": sum(probe.cached_tokens > 0 for probe in probes[arm]),
            "histogram": [bins.count(i) for i in range(_NUM_BINS)],
        }
        if arm != "cold":
            value, *interval = auc(times[arm], times["cold"])
            arms[arm] |= {"auc": value, "interval": interval}

    other_low, other_high = arms["other"]["interval"]
    reported_hit = arms["other"]["hits"] > len(probes["other"]) / 2 > arms["cold"]["hits"]
    if reported_hit or not other_low <= 0.5 <= other_high:
        result = "leak"
    else:
        result = "pass" if arms["own"]["interval"][0] > 0.5 else "inconclusive"
    return {
        "result": result,
        "confidence": CONFIDENCE,
        "histogram_range_ms": [low * 1000, max(every) * 1000],
        "arms": arms,
    }


def _measure(
    prober: Client, other: Client, scope: str, options: AuditOptions
) -> dict[str, list[Probe]]:
    """Each probe has a new prefix, since probing caches it."""
    rng = random.SystemRandom()
    probes: dict[str, list[Probe]] = {arm: [] for arm in _ARMS}
    rounds = range(options.rounds)
    for _ in track(rounds, "probing", console=stderr, disable=not stderr.is_terminal):
        texts = {arm: " ".join(rng.choices(_WORDS, k=options.words)) for arm in _ARMS}
        _probe(prober, texts["own"], scope, options.model)
        _probe(other, texts["other"], scope, options.model)
        for arm in rng.sample(_ARMS, len(_ARMS)):  # Drift and order then favour no arm.
            probes[arm].append(_probe(prober, texts[arm], scope, options.model))
    return probes


def _probe(client: Client, text: str, scope: str, model: str | None) -> Probe:
    started = time.perf_counter()
    stream = client.stream(
        text, model=model, max_tokens=1, cache_scope=scope, timeout=_TIMEOUT_SECONDS
    )
    first = next(stream)
    seconds = time.perf_counter() - started
    usage = [first, *stream][-1].usage
    return Probe(seconds, usage.cached_tokens if usage else 0)


def _print(report: dict[str, Any]) -> None:
    tallest = max(max(arm["histogram"]) for arm in report["arms"].values())
    low, high = report["histogram_range_ms"]
    print_table(
        (
            "prefix",
            "median",
            "AUC",
            f"{CONFIDENCE:.1%} interval",
            f"{low:.0f} to {high:.0f} ms, log",
        ),
        [
            (
                name,
                f"{arm['median_ms']:.1f} ms",
                f"{arm['auc']:.2f}" if "auc" in arm else "-",
                "{:.2f} to {:.2f}".format(*arm["interval"]) if "auc" in arm else "-",
                "|" + "".join(_BARS[math.ceil(8 * n / tallest)] for n in arm["histogram"]) + "|",
            )
            for name, arm in report["arms"].items()
        ],
    )
    stdout.print(f"{report['result']}: {_VERDICTS[report['result']]}", soft_wrap=True)
