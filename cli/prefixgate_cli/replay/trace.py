"""Rows of a Mooncake-format trace."""

from typing import Any, NamedTuple

from prefixgate_cli.jsonl import BadRow


class Row(NamedTuple):
    seconds: float
    tenant: str
    num_tokens: int
    block_ids: list[int]  # of the full blocks


def parse_row(row: dict[str, Any], block_size: int) -> Row:
    timestamp, length, ids = (_required(row, n) for n in ("timestamp", "input_length", "hash_ids"))
    if type(timestamp) not in (int, float) or not 0 <= timestamp < 2**53:
        raise BadRow("timestamp must be a number of milliseconds")
    if not _is_whole(length) or length < 1:
        raise BadRow("input_length must be a whole number above 0")
    if not isinstance(ids, list) or not all(map(_is_whole, ids)):
        raise BadRow("hash_ids must be a list of whole numbers")
    num_full, rest = divmod(int(length), block_size)
    if len(ids) not in (num_full, num_full + bool(rest)):
        raise BadRow(
            f"{len(ids)} hash_ids do not fit {length} tokens in blocks of {block_size}; "
            "set --block-size to the trace's"
        )
    tenant = row.get("tenant")
    if not (tenant is None or type(tenant) in (str, int)):
        raise BadRow("tenant must be a string or a whole number")
    name = "default" if tenant is None else str(tenant)
    return Row(timestamp / 1000, name, int(length), [int(each) for each in ids[:num_full]])


def _required(row: dict[str, Any], name: str) -> Any:
    if row.get(name) is None:
        raise BadRow(f"{name} is missing")
    return row[name]


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
