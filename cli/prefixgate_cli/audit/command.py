"""`prefixgate audit`: can one tenant tell, by timing, what another has sent?"""

import contextlib
import json
import math
import statistics
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from prefixgate.internal.cache.runs import RUN_TOKENS
from prefixgate_cli.audit import inputs
from prefixgate_cli.audit.probing import ARMS, Prober
from prefixgate_cli.audit.senders import GrpcSender, HttpSender, Probe, Sender
from prefixgate_cli.common.output import print_table, stdout
from prefixgate_cli.remote.options import ApiKey, RemoteModelOptions

CONFIDENCE = 0.999  # High, so that an audit run every night does not cry wolf.
EXIT_CODES = {"pass": 0, "leak": 3, "inconclusive": 4}
_BARS = " ▁▂▃▄▅▆▇█"
_NUM_BINS = 24
_DEFAULT_WORDS = {"text": 256, "chat": 2048}
_FOREIGN = {"other": "the other tenant's prefix", "scope": "another scope's prefix"}
_VERDICTS = {
    "pass": "the tenant's own prefix is faster. The other tenant's and another scope's cannot be "
    "told from cold.",
    "leak": "{leaks} can be told from a cold one.",
    "inconclusive": "even the tenant's own prefix is no faster. Raise --words or --rounds.",
}
_NONE_KEPT = (
    "no tier gave back the tenant's own prefixes. Lower --displace-words for host memory. "
    f"For the store, raise --words: it keeps only whole runs of {RUN_TOKENS} tokens."
)


HttpUrl = Annotated[str, StringConstraints(pattern=r"^https?://[!-~]+$")]


class AuditOptions(RemoteModelOptions):
    other_api_key: ApiKey = Field(repr=False, description="A key of another tenant.")
    rounds: int = Field(40, ge=10, description="Samples in each arm.")
    probe: Literal["text", "chat"] = Field(
        "text",
        description="`chat` sends long chats with tools, to test what the gateway remembers too.",
    )
    words: int | None = Field(
        None,
        ge=1,
        description="Length of each prefix, about a token a word. By default, 256 for a text and "
        "2,048 for a chat.",
    )
    http_url: HttpUrl | None = Field(
        None, description="Call OpenAI's API at this base URL, which ends in /v1, in place of gRPC."
    )
    displace_words: int = Field(
        0,
        ge=0,
        description="Fresh text that each tenant sends between all prefixes and their probes, "
        "to push them into host memory or the store.",
    )
    json_: bool = Field(False, description="Print JSON.")


def audit(options: AuditOptions) -> None:
    """Test the timing isolation of tenants and scopes, on a deployment that you own.

    Exits with 0 for a pass, 3 for a leak and 4 if inconclusive.
    """
    with contextlib.ExitStack() as stack:

        def sender(api_key: str) -> Sender:
            if options.http_url:
                return HttpSender(options.http_url, api_key, options.ca_file)
            return GrpcSender(stack.enter_context(options.client(api_key)))

        own, other = sender(options.api_key), sender(options.other_api_key)
        prober = Prober(own, other, options.model, options.displace_words)
        stack.callback(prober.clean_up)
        make = prober.choose_chat() if options.probe == "chat" else inputs.text
        probes = prober.measure(
            make, options.words or _DEFAULT_WORDS[options.probe], options.rounds
        )
    report = judge(probes)
    if options.json_:
        print(json.dumps(report, indent=2))
    else:
        _print(report, displaced=bool(options.displace_words))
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
    """Returns the audit's report: each arm's statistics, and pass, leak or inconclusive."""
    times = {arm: [probe.seconds for probe in probes[arm]] for arm in ARMS}
    every = [seconds for arm in ARMS for seconds in times[arm]]
    low, span = min(every), math.log(max(every) / min(every)) or 1
    # Every chat starts with its template's own text, and finding only that is no hit.
    common_tokens = max(probe.cached_tokens for probe in probes["cold"])
    arms: dict[str, dict[str, Any]] = {}
    for arm in ARMS:
        bins = [int(math.log(seconds / low) / span * (_NUM_BINS - 1)) for seconds in times[arm]]
        arms[arm] = {
            "median_ms": statistics.median(times[arm]) * 1000,
            "hits": sum(probe.cached_tokens > common_tokens for probe in probes[arm]),
            "loaded": sum(probe.loaded_tokens > 0 for probe in probes[arm]),
            "histogram": [bins.count(i) for i in range(_NUM_BINS)],
        }
        if arm != "cold":
            value, *interval = auc(times[arm], times["cold"])
            arms[arm] |= {"auc": value, "interval": interval}

    def is_leak(arm: str) -> bool:
        low, high = arms[arm]["interval"]
        return bool(arms[arm]["hits"] > len(probes[arm]) / 2 or not low <= 0.5 <= high)

    if leaks := [*filter(is_leak, _FOREIGN)]:
        result = "leak"
    else:
        result = "pass" if arms["own"]["interval"][0] > 0.5 else "inconclusive"
    return {
        "result": result,
        "leaks": leaks,
        "confidence": CONFIDENCE,
        "histogram_range_ms": [low * 1000, max(every) * 1000],
        "arms": arms,
    }


def _print(report: dict[str, Any], *, displaced: bool) -> None:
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
    leaks = " and ".join(_FOREIGN[arm] for arm in report["leaks"])
    verdict = _VERDICTS[report["result"]].format(leaks=leaks)
    if displaced:
        for count, label in (("hits", "hit the cache"), ("loaded", "were loaded from the store")):
            counts = ", ".join(f"{name} {arm[count]}" for name, arm in report["arms"].items())
            stdout.print(f"Probes that {label}: {counts}", soft_wrap=True)
        if report["result"] == "inconclusive" and not report["arms"]["own"]["hits"]:
            verdict = _NONE_KEPT
    stdout.print(f"{report['result']}: {verdict}", soft_wrap=True)
