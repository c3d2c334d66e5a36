"""Proposes changes to a log's prompts, and makes them."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from prefixgate_cli.explain import clauses, json_keys, popularity
from prefixgate_cli.explain.entry import Entry
from prefixgate_cli.explain.kinds import Kind, classify
from prefixgate_cli.explain.varying import Span, varying_spans

Decode = Callable[[Sequence[int]], str]

_ANCHOR_CHARS = 24
_MAX_HEADER_CHARS = 400
_VOTES = 50
_CONTEXT_TOKENS = 24


class Part(NamedTuple):
    """What one request has that a fix would change."""

    span: Span
    varies_from: int
    varies_to: int


@dataclass(eq=False)
class Fix:
    """One change to the code that builds prompts: sorting keys, or moving a part last."""

    kind: Kind
    parts: dict[int, list[Part]] = field(default_factory=dict)  # by the entry's index
    sorted_texts: dict[str, str] = field(default_factory=dict)


def propose(entries: Sequence[Entry], decode: Decode) -> list[Fix]:
    """Whether a fix is worth making is for the simulation to say."""
    cached = {i: entry for i, entry in enumerate(entries) if not entry.bypass_cache}
    sorting = _key_sorting(cached)
    # Sorted first, or a shuffled object would be taken for varying text.
    cached = {i: repair(entry, i, [sorting]) for i, entry in cached.items()}

    slots: dict[object, list[tuple[int, Part]]] = defaultdict(list)
    measured = popularity.measure([*cached.values()])
    for (i, entry), words in zip(cached.items(), measured, strict=True):
        for part in _widened(entry, varying_spans(entry, words)):
            for place, line in _lines(entry, part):
                slots[_anchor(entry, part.span), place].append((i, line))

    # The same slip in several templates is one finding.
    labelled: dict[int, list[tuple[Part, Kind]]] = defaultdict(list)
    for members in slots.values():
        votes = Counter(_kind(cached[i], part, decode) for i, part in members[:_VOTES])
        for i, part in members:
            labelled[i].append((part, votes.most_common(1)[0][0]))
    fixes: dict[object, Fix] = {}
    for i in sorted(labelled):
        seen: Counter[object] = Counter()
        for part, kind in sorted(labelled[i]):
            group = (part.span.message, cached[i].roles[part.span.message], kind)
            seen[group] += kind in ("timestamp", "id", "name")
            fix = fixes.setdefault((group, min(seen[group], 2)), Fix(kind))
            fix.parts.setdefault(i, []).append(part)
    return [fix for fix in (sorting, *fixes.values()) if len(fix.parts) > 1]


def repair(entry: Entry, index: int, fixes: Iterable[Fix]) -> Entry:
    """Returns the entry with the fixes made. No text is lost, except whitespace."""
    texts, spans = list(entry.texts), []
    for fix in fixes:
        if fix.kind != "reordered_json_keys":
            spans += [part.span for part in fix.parts.get(index, ())]
        elif index in fix.parts:
            texts = [fix.sorted_texts.get(text, text) for text in texts]
    if not spans:
        return replace(entry, texts=tuple(texts))

    kept: dict[int, list[str]] = defaultdict(list)
    moved: dict[int, list[str]] = defaultdict(list)
    done: Counter[int] = Counter()
    destinations = entry.destinations()
    for message, start, end in sorted(spans):
        kept[message].append(texts[message][done[message] : start])
        moved[destinations[message]].append(texts[message][start:end])
        done[message] = end
    for message, pieces in kept.items():
        texts[message] = "".join(pieces) + texts[message][done[message] :]
    for message, pieces in moved.items():
        if entry.field == "token_ids":
            texts[message] += "".join(pieces)
        else:
            texts[message] = "\n".join(filter(None, [texts[message], *map(str.strip, pieces)]))
    left = [i for i, text in enumerate(texts) if text or i not in kept]
    roles = tuple(entry.roles[i] for i in left)
    return replace(entry, roles=roles, texts=tuple(texts[i] for i in left))


def _key_sorting(entries: dict[int, Entry]) -> Fix:
    written = {i: entry for i, entry in entries.items() if entry.field != "token_ids"}
    changes = json_keys.sorted_texts(text for entry in written.values() for text in entry.texts)
    fix = Fix("reordered_json_keys", sorted_texts=changes)
    for i, entry in written.items():
        for message, text in enumerate(entry.texts):
            if text in changes:
                at = len(os.path.commonprefix([text, changes[text]]))  # noqa: RUF071 - not paths
                start = max(0, text.rfind("{", 0, at)) if at < len(text) else text.find("{")
                fix.parts[i] = [Part(Span(message, start, len(text)), start, len(text))]
                break
    return fix


def _widened(entry: Entry, spans: list[Span]) -> list[Part]:
    parts: list[Part] = []
    for message, start, end in spans:
        wide = (start, end)
        if entry.field != "token_ids":
            wide = clauses.widen(entry.texts[message], start, end)
        if parts and (last := parts[-1]).span.message == message and wide[0] < last.span.end:
            whole = Span(message, last.span.start, max(last.span.end, wide[1]))
            parts[-1] = Part(whole, last.varies_from, end)
        else:
            parts.append(Part(Span(message, *wide), start, end))
    return parts


def _lines(entry: Entry, part: Part) -> Iterator[tuple[int, Part]]:
    """Splits a header such as "Time: ...", "User: ..." so that each line is named for itself."""
    message, start, end = part.span
    lines = entry.texts[message][start:end].splitlines(keepends=True)
    is_header = entry.field != "token_ids" and end - start <= _MAX_HEADER_CHARS
    if not (is_header and all(":" in line or line.isspace() for line in lines)):
        yield 0, part
        return
    starts: list[int] = []
    for line in lines:
        if not starts or not line.isspace():
            starts.append(start)
        start += len(line)
    for place, (first, last) in enumerate(zip(starts, [*starts[1:], end], strict=True)):
        value = entry.texts[message].find(":", first, last) + 1
        varies_from = part.varies_from if first <= part.varies_from < last else max(first, value)
        varies_to = part.varies_to if varies_from < part.varies_to < last else last
        yield place, Part(Span(message, first, last), varies_from, varies_to)


def _anchor(entry: Entry, span: Span) -> tuple[int, str]:
    """Names a place in a template by the fixed text beside it."""
    text = entry.texts[span.message]
    after = text[span.end : span.end + _ANCHOR_CHARS]
    return span.message, after or text[max(0, span.start - _ANCHOR_CHARS) : span.start]


def _kind(entry: Entry, part: Part, decode: Decode) -> Kind:
    message, start, end = part.span
    text = entry.texts[message]
    if entry.field != "token_ids":
        return classify(text[start:end], part.varies_from - start, part.varies_to - start)
    before, value = text[max(0, start - _CONTEXT_TOKENS) : start], text[start:end]
    before, value = decode([*map(ord, before)]), decode([*map(ord, value)])
    return classify(before + value, len(before), len(before + value))
