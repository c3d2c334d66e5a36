"""Reads a body's messages or tools, but not those that an earlier body had too."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.prompt.builder import scope_of
from prefixgate_gateway.prompt.memory import Recalled, TenantMemory

# Takes the index of an item that starts a message or a tool. Yields each message or tool from there
# on, with the index of its first item.
ReadFrom = Callable[[int], Iterable[tuple[int, Any]]]

_BYTES_PER_VALUE = 100  # of memory, beside the value's own


class _Read(NamedTuple):
    starts: Sequence[int] = ()
    values: Sequence[bytes] = ()  # each as a serialised request that holds nothing else


def read_list(
    request: pb.GenerateRequest | pb.WarmRequest,
    field: Literal["messages", "tools"],
    items: Sequence[Any],
    read_from: ReadFrom,
    memory: TenantMemory | None,
    kind: bytes,
) -> Sequence[int]:
    """Adds what `items` hold to the request's `field`. Returns the first item's index for each.

    The request must have its scope and `bypass_cache` already. `kind` names the items' format.
    """
    is_text = bool(items) and isinstance(items[0], msgspec.Raw)
    if not (memory and is_text) or getattr(request, "bypass_cache", False):
        read = [*read_from(0)]
        getattr(request, field).extend(value for _, value in read)
        return [start for start, _ in read]

    kind += b" in " + type(request).__name__.encode()
    recalled: Recalled[_Read]
    recalled = memory.within(scope_of(request).encode()).recall(kind, map(bytes, items))
    earlier = recalled.value or _Read()
    # The last value that starts in the shared items is read again, since new items may add to it.
    num_kept = max(0, bisect_left(earlier.starts, recalled.num_shared) - 1)
    starts, values = [*earlier.starts[:num_kept]], [*earlier.values[:num_kept]]
    for start, value in read_from(earlier.starts[num_kept] if num_kept else 0):
        getattr(holder := type(request)(), field).append(value)
        starts.append(start)
        values.append(holder.SerializeToString())
    request.MergeFromString(serialised := b"".join(values))
    recalled.keep(_Read(starts, values), len(serialised) + _BYTES_PER_VALUE * len(values))
    return starts
