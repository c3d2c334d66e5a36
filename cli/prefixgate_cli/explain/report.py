"""An analysis as JSON, and as text."""

import os
from collections.abc import Sequence
from typing import Any

from prefixgate_cli.explain.analysis import Analysis
from prefixgate_cli.explain.entry import Entry
from prefixgate_cli.explain.fixes import Decode, Fix, Part
from prefixgate_cli.output import printable

Json = dict[str, Any]

_EXCERPT_CHARS = 60
_EXCERPT_LEAD = 36
_NUM_EXAMPLES = 2
_HEADLINES = {
    "timestamp": "A timestamp",
    "id": "An id",
    "name": "A name",
    "number": "A number",
    "text": "Varying text",
    "reordered_json_keys": "JSON with its keys in changing order",
}


def describe(entries: Sequence[Entry], analysis: Analysis, decode: Decode) -> Json:
    return {
        "hit_rate": analysis.actual.hit_rate,
        "achievable_hit_rate": analysis.achievable.hit_rate,
        "findings": [
            _finding(entries, fix, decode) | {"hit_rate_if_left": others.hit_rate}
            for fix, others in analysis.without.items()
        ],
        "requests": len(entries),
        "prompt_tokens": analysis.actual.prompt_tokens,
        "cached_tokens": analysis.actual.cached_tokens,
        "namespaces": len({(e.tenant, e.cache_scope) for e in entries if not e.bypass_cache}),
        "bypassed_requests": sum(entry.bypass_cache for entry in entries),
    }


def as_text(report: Json) -> str:
    lines = [f"{report['requests']:,} requests, {report['prompt_tokens']:,} prompt tokens"]
    if report["namespaces"] > 1:
        lines.append(f"in {report['namespaces']:,} tenants and scopes, which share nothing")
    if report["bypassed_requests"]:
        lines.append(f"{report['bypassed_requests']:,} bypass the cache, and count as misses")
    lines += ["", f"hit rate    {report['hit_rate']:6.1%}"]
    if not report["findings"]:
        return "\n".join([*lines, "", "Found nothing that varies in front of shared text."])
    lines.append(f"achievable  {report['achievable_hit_rate']:6.1%}")
    for number, finding in enumerate(report["findings"], 1):
        place = finding["field"]
        if place == "messages":
            place = f"messages[{finding['message']}] ({printable(finding['role'])})"
        headline = f"{_HEADLINES[finding['kind']]} in {place} at offset {finding['offset']}"
        lines += ["", f"{number}. {headline}, in {finding['requests']:,} requests"]
        lines += [f"     line {e['line']}: {printable(e['excerpt'])}" for e in finding["examples"]]
        advice = "Sort the keys." if finding["kind"] == "reordered_json_keys" else "Move it last."
        if len(report["findings"]) > 1:
            advice += f" Without this, the other changes reach {finding['hit_rate_if_left']:.1%}."
        lines.append(f"   {advice}")
    return "\n".join(lines)


def _finding(entries: Sequence[Entry], fix: Fix, decode: Decode) -> Json:
    examples: dict[str, tuple[Entry, Part]] = {}
    for i, (part, *_) in fix.parts.items():
        examples.setdefault(_excerpt(entries[i], part, decode), (entries[i], part))
        if len(examples) == _NUM_EXAMPLES:
            break
    excerpt, (entry, part) = next(iter(examples.items()))
    message, is_chat = part.span.message, entry.field == "messages"
    return {
        "kind": fix.kind,
        "field": entry.field,
        "message": message if is_chat else None,
        "role": entry.roles[message] if is_chat else None,
        "offset": _divergence([*examples.values()]),
        "excerpt": excerpt,
        "requests": len(fix.parts),
        "examples": [{"line": e.line, "excerpt": text} for text, (e, _) in examples.items()],
    }


def _divergence(examples: list[tuple[Entry, Part]]) -> int:
    """Where in its message the first example parts from the other."""
    rests = [entry.texts[part.span.message][part.span.start :] for entry, part in examples]
    first = examples[0][1]
    common = len(os.path.commonprefix(rests))  # noqa: RUF071 - not paths
    at = first.span.start + common
    return at if len(rests) > 1 and first.varies_from <= at < first.varies_to else first.varies_from


def _excerpt(entry: Entry, part: Part, decode: Decode) -> str:
    message, start, end = part.span
    text = entry.texts[message]
    if entry.field == "token_ids":
        return decode([*map(ord, text[max(0, start - 4) : end][:_EXCERPT_CHARS])])[:_EXCERPT_CHARS]
    start = max(start, part.varies_from - _EXCERPT_LEAD)
    return text[start:end][:_EXCERPT_CHARS].strip()
