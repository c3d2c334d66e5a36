"""Adds, sets and removes items in YAML text. The rest, comments included, stays as it is.

Loading and dumping would move or lose the comments beside a removed item.
"""

import json
import re
from decimal import Decimal
from functools import partial
from typing import Any

from ruamel.yaml import YAML, MappingNode, ScalarNode, SequenceNode

Path = tuple[str, ...]

# Other text is quoted, since some parser could read it as another type.
_PLAIN_TEXT = re.compile(r"[a-z][a-z0-9_-]*")
_KEYWORDS = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
_BLANK_VALUE = re.compile(r"\s*:([ \t]*(?:null|Null|NULL|~|\{\s*\}|\[\s*\]))?")


def append(text: str, path: Path, item: dict[str, Any] | list[Any]) -> str:
    """Extends the mapping or list at `path` with the one entry in `item`, making it if need be."""
    parent = _find(text, path[:-1])
    key, node = _entry(parent, path[-1]) if path else (None, parent)
    if node is None:
        return append(text, path[:-1], {path[-1]: item})
    items = [] if isinstance(node, ScalarNode) else _items(node)
    if items and not node.flow_style:
        first = items[0][0].start_mark.index
        indent = re.split(r"\S", text[text.rfind("\n", 0, first) + 1 :], maxsplit=1)[0]
        return _insert_lines(text, _end(node), _block(item, indent))
    if items:
        at = _end(*items[-1])
        return f"{text[:at]}, {_inline(item, as_json=True)[1:-1]}{text[at:]}"
    assert key is not None
    blank = _BLANK_VALUE.match(text, key.end_mark.index)
    assert blank is not None
    head, tail = text[: blank.start(1) if blank[1] else blank.end()], text[blank.end() :]
    if parent.flow_style:
        return f"{head} {_inline(item, as_json=True)}{tail}"
    return _insert_lines(head + tail, len(head), _block(item, " " * (key.start_mark.column + 2)))


def put(text: str, path: Path, name: str, value: Any) -> str:
    """Sets one entry of the mapping at `path`, to a scalar or a list of strings.

    Where the old list has an item on each line, the items that stay keep their lines. They must
    come first in `value`, in their old order.
    """
    parent = _find(text, path)
    key, node = _entry(parent, name)
    if node is None:
        return append(text, path, {name: value})
    if isinstance(node, SequenceNode) and not node.flow_style:
        text = _keep_only(text, (*path, name), value or [])
        return text if value else put(text, path, name, value)
    written = _inline(value, as_json=parent.flow_style)
    if node.value:
        return text[: node.start_mark.index] + written + text[node.end_mark.index :]
    after = text.index(":", key.end_mark.index) + 1
    return f"{text[:after]} {written}{text[after:]}"


def remove(text: str, path: Path, name: str) -> str:
    """Removes the entry `name` of the mapping at `path`. Raises KeyError if it is not there."""
    positions = {key.value: i for i, (key, _) in enumerate(_find(text, path).value)}
    return delete(text, path, positions[name])


def delete(text: str, path: Path, position: int) -> str:
    """Removes one entry of the mapping or list at `path`."""
    node = _find(text, path)
    items = _items(node)
    start, end = items[position][0].start_mark.index, _end(*items[position])
    if not node.flow_style:
        start, end = text.rfind("\n", 0, start) + 1, _next_line(text, end)
    elif comma := re.compile(r"\s*,[ \t]*").match(text, end):
        end = comma.end()
    elif position:
        start = _end(*items[position - 1])
    return text[:start] + text[end:]


def _keep_only(text: str, path: Path, wanted: list[str]) -> str:
    """Adds and removes items of the list at `path`, until it has just those that are `wanted`."""
    old = [item.value for item in _find(text, path).value]
    for item in (item for item in wanted if item not in old):
        text = append(text, path, [item])
    for position in reversed([i for i, item in enumerate(old) if item not in wanted]):
        text = delete(text, path, position)
    return text


def _find(text: str, path: Path) -> Any:
    node = YAML().compose(text)
    for name in path:
        node = _entry(node, name)[1]
    return node


def _entry(mapping: Any, name: str) -> tuple[Any, Any]:
    return next(((k, v) for k, v in mapping.value if k.value == name), (None, None))


def _items(node: Any) -> list[tuple[Any, ...]]:
    return list(node.value) if isinstance(node, MappingNode) else [(item,) for item in node.value]


def _end(*nodes: Any) -> int:
    """Returns where the nodes' own text ends. A block's end mark is past the comments after it."""
    ends = [0]
    for node in nodes:
        if isinstance(node, ScalarNode):
            ends.append(node.end_mark.index if node.value or node.style else 0)
        elif node.flow_style:
            ends.append(node.end_mark.index)
        else:
            ends += [_end(*item) for item in _items(node)]
    return max(ends)


def _next_line(text: str, index: int) -> int:
    return text.find("\n", index - 1) + 1 or len(text)


def _insert_lines(text: str, after: int, lines: list[str]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    at = _next_line(text, after)
    head = text[:at] if text[:at].endswith("\n") else text[:at] + newline
    return head + "".join(line + newline for line in lines) + text[at:]


def _block(item: dict[str, Any] | list[Any], indent: str) -> list[str]:
    """Returns the lines of a mapping or a list. A list of scalars within it takes one line."""
    if isinstance(item, list):
        return [f"{indent}- {_inline(each)}" for each in item]
    lines = []
    for key, value in item.items():
        if isinstance(value, dict) or (isinstance(value, list) and isinstance(value[0], dict)):
            lines += [f"{indent}{_inline(key)}:", *_block(value, indent + "  ")]
        else:
            lines.append(f"{indent}{_inline(key)}: {_inline(value)}")
    return lines


def _inline(value: Any, *, as_json: bool = False) -> str:
    """Writes a value on one line. With `as_json` all text is quoted, so a JSON file stays JSON."""
    write = partial(_inline, as_json=as_json)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{write(k)}: {write(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(write, value))}]"
    if isinstance(value, Decimal):
        return f"{value:f}"
    if not isinstance(value, str):
        return json.dumps(value).removesuffix(".0")
    if not as_json and _PLAIN_TEXT.fullmatch(value) and value not in _KEYWORDS:
        return value
    return json.dumps(value, ensure_ascii=not value.isprintable())
