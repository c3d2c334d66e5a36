"""An analysis as JSON, and as text."""

import os
from collections.abc import Sequence
from typing import Any

from prefixgate_cli.common.output import printable
from prefixgate_cli.explain.analysis import Analysis
from prefixgate_cli.explain.entry import Entry
from prefixgate_cli.explain.fix import Fix, Part
from prefixgate_cli.explain.history import MAX_GROWTH
from prefixgate_cli.explain.moves import Decode
from prefixgate_cli.explain.simulation import Totals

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
    "reordered_tools": "Tools in changing order",
    "reordered_documents": "Documents in changing order",
    "trimmed_history": "A history that has lost its oldest turns",
    "needless_scope": "A cache_scope that no other request has",
}
_ADVICE = {
    "reordered_json_keys": "Sort the keys.",
    "reordered_tools": "Sort them by name.",
    "reordered_documents": "Sort them.",
    "trimmed_history": f"Let it grow to {MAX_GROWTH} times as many messages, then trim it at once.",
    "needless_scope": "Leave it out, and name the end user in `user`.",
}
_CAUTIONS = {
    "reordered_documents": "Sorting loses the documents' ranking, and may renumber them.",
    "trimmed_history": "A longer history must still fit the model's context.",
    "needless_scope": "Without a scope or a user, speed shows what others in the tenant sent.",
}
_LOSES_AUTHORITY = (
    "Move only data out of a system message. Its rules would lose their authority elsewhere."
)


def describe(entries: Sequence[Entry], analysis: Analysis, shared: Totals, decode: Decode) -> Json:
    """`shared` has the hits that the log would get if its end users were ignored."""
    return {
        "hit_rate": analysis.actual.hit_rate,
        "achievable_hit_rate": analysis.achievable.hit_rate,
        "findings": [
            _finding(entries, fix, decode)
            | {
                "hit_rate_if_left": others.hit_rate,
                "cost_tokens": others.computed_tokens - analysis.achievable.computed_tokens,
            }
            for fix, others in analysis.without.items()
        ],
        "requests": len(entries),
        "prompt_tokens": analysis.actual.prompt_tokens,
        "cached_tokens": analysis.actual.cached_tokens,
        "tokens_in_blocks": analysis.actual.tokens_in_blocks,
        "tokens_in_snapshots": analysis.actual.tokens_in_snapshots,
        "namespaces": len({(e.tenant, e.cache_scope) for e in entries if not e.bypass_cache}),
        "end_users": len({(e.tenant, e.user) for e in entries if any(e.user)}),
        "hit_rate_if_users_share": shared.hit_rate,
        "bypassed_requests": sum(entry.bypass_cache for entry in entries),
    }


def as_text(report: Json) -> str:
    noun = "request" if report["requests"] == 1 else "requests"
    lines = [f"{report['requests']:,} {noun}, {report['prompt_tokens']:,} prompt tokens"]
    if report["namespaces"] > 1:
        lines.append(f"in {report['namespaces']:,} tenants and scopes, which share nothing")
    if report["end_users"] > 1:
        lines += [
            f"from {report['end_users']:,} end users, who share only system prompts and tools",
            f"(with share_between_users, the hit rate is {report['hit_rate_if_users_share']:.1%})",
        ]
    if report["bypassed_requests"]:
        lines.append(f"{report['bypassed_requests']:,} bypass the cache, and count as misses")
    if in_snapshots := report["tokens_in_snapshots"]:
        blocks = f"{report['tokens_in_blocks']:,} tokens in blocks"
        lines.append(f"the cache would hold {blocks}, and snapshots worth {in_snapshots:,} more")
    lines += ["", f"hit rate    {report['hit_rate']:6.1%}"]
    if not report["findings"]:
        return "\n".join([*lines, "", "Found nothing that varies in front of shared text."])
    lines.append(f"achievable  {report['achievable_hit_rate']:6.1%}")
    for number, finding in enumerate(report["findings"], 1):
        headline = f"{_HEADLINES[finding['kind']]}{_place(finding)}"
        lines += ["", f"{number}. {headline}, in {finding['requests']:,} requests"]
        for example in finding["examples"]:
            where = f"{report['line_unit']} {example['line']}"
            lines.append(f"     {where}: {printable(example['excerpt'])}")
        cost = f"It costs {finding['cost_tokens']:,} computed tokens."
        advice = f"{cost} {_ADVICE.get(finding['kind'], 'Move it last.')}"
        if len(report["findings"]) > 1:
            advice += f" Without this, the other changes reach {finding['hit_rate_if_left']:.1%}."
        lines += [f"   {line}" for line in (advice, finding["caution"]) if line]
    return "\n".join(lines)


def _place(finding: Json) -> str:
    place = finding["field"]
    if finding["kind"] in ("reordered_tools", "needless_scope"):
        return ""
    if place == "tools":
        return " in the tools' parameters"
    if place == "messages":
        place = f"messages[{finding['message']}] ({printable(finding['role'])})"
    if finding["kind"] == "trimmed_history":
        return f" before {place}"
    return f" in {place} at offset {finding['offset']}"


def _finding(entries: Sequence[Entry], fix: Fix, decode: Decode) -> Json:
    examples: dict[str, tuple[Entry, Part]] = {}
    for i, (part, *_) in fix.parts.items():
        examples.setdefault(_excerpt(fix, entries[i], part, decode), (entries[i], part))
        if len(examples) == _NUM_EXAMPLES:
            break
    excerpt, (entry, part) = next(iter(examples.items()))
    field = fix.field or entry.field
    message, is_chat = part.span.message, field == "messages"
    return {
        "kind": fix.kind,
        "field": field,
        "message": message if is_chat else None,
        "role": entry.roles[message] if is_chat else None,
        "offset": _divergence(fix, [*examples.values()]),
        "excerpt": excerpt,
        "requests": len(fix.parts),
        "examples": [{"line": e.line, "excerpt": text} for text, (e, _) in examples.items()],
        "caution": _caution(entries, fix),
    }


def _caution(entries: Sequence[Entry], fix: Fix) -> str | None:
    if fix.rewrite:
        return _CAUTIONS.get(fix.kind)
    for i, parts in fix.parts.items():
        roles, destinations = entries[i].roles, entries[i].destinations()
        if any(roles[m] == "system" != roles[destinations[m]] for (m, _, _), _, _ in parts):
            return _LOSES_AUTHORITY
    return None


def _divergence(fix: Fix, examples: list[tuple[Entry, Part]]) -> int:
    """Where in its message the first example parts from the other."""
    first = examples[0][1]
    if fix.field or fix.kind == "trimmed_history":
        return first.varies_from
    rests = [entry.texts[part.span.message][part.span.start :] for entry, part in examples]
    common = len(os.path.commonprefix(rests))  # noqa: RUF071 - not paths
    at = first.span.start + common
    return at if len(rests) > 1 and first.varies_from <= at < first.varies_to else first.varies_from


def _excerpt(fix: Fix, entry: Entry, part: Part, decode: Decode) -> str:
    message, start, end = part.span
    if fix.kind == "reordered_tools":
        return ", ".join(tool.name for tool in entry.tools)[:_EXCERPT_CHARS]
    if fix.field == "tools":
        name, _, parameters = entry.tools[message]
        return f"{name}: {parameters[start:]}"[:_EXCERPT_CHARS]
    if fix.field == "cache_scope":
        return entry.cache_scope[:_EXCERPT_CHARS]
    text = entry.texts[message]
    if entry.field == "token_ids":
        return decode([*map(ord, text[max(0, start - 4) : end][:_EXCERPT_CHARS])])[:_EXCERPT_CHARS]
    start = max(start, part.varies_from - _EXCERPT_LEAD)
    return text[start:end][:_EXCERPT_CHARS].strip()
