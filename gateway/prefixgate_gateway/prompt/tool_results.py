"""Pairs tool results with their calls. Most templates print no ids, and leave that to the order."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.request.refusals import bad_field

IndexedMessage = tuple[int, pb.Message]  # with its index in the request, which errors name

_MAX_QUOTED_CHARS = 64


def split_into_stretches(messages: list[IndexedMessage]) -> list[list[IndexedMessage]] | None:
    """Splits the end of a chat wherever no result is parted from its call.

    Returns None if a result may belong to a call that comes before these messages.
    """
    starts: list[int] = []
    latest, by_id = None, dict[str, int]()  # the positions of turns that make calls
    for at, (i, message) in enumerate(messages):
        if calls := message.tool_calls:
            latest = at
            by_id |= {call.id: at for call in calls if call.id}
        owner = None
        if message.role == "tool":
            call_id = message.tool_call_id
            if i > at and call_id not in by_id and (call_id or latest is None):
                return None
            owner = by_id.get(call_id, latest)
        if owner is None:
            starts.append(at)
        else:
            del starts[bisect_right(starts, owner) :]
    return [messages[start:end] for start, end in pairwise([*starts, len(messages)])]


def pair_results_with_calls(stretch: list[IndexedMessage]) -> Iterator[IndexedMessage]:
    """Yields the messages, with each turn's results in the order of its calls, and named by them.

    Raises Refusal if a result would be read as another call's.
    """
    if len(stretch) == 1:
        yield from stretch
        return
    rounds: list[_Round] = []  # The first message makes calls, or it would be alone.
    by_id: dict[str, _Round] = {}  # Some clients use the same ids in every turn.
    for i, message in stretch:
        if calls := message.tool_calls:
            rounds.append(_Round(i, calls))
            by_id |= {call.id: rounds[-1] for call in calls if call.id}
        latest = rounds[-1]
        if message.role != "tool":
            latest.messages.append((i, message))
        elif owner := by_id.get(message.tool_call_id):
            owner.add_result(i, message, is_late=owner is not latest)
        elif message.tool_call_id and all(call.id for call in latest.calls):
            raise bad_field(
                ("messages", i, "tool_call_id"),
                f"is {message.tool_call_id[:_MAX_QUOTED_CHARS]!r}, and no earlier call has that id",
            )
        else:
            latest.add_result_without_id(i, message)
    for each in rounds:
        yield from each.in_order()


class _Round:
    """A turn that makes calls, and all messages up to the next such turn."""

    def __init__(self, index: int, calls: Sequence[pb.ToolCall]) -> None:
        self.calls = list(calls)
        self.messages: list[IndexedMessage | None] = []  # None is a slot for a result.
        self._index = index
        self._results: dict[int, list[IndexedMessage]] = defaultdict(list)  # by call position
        self._without_id: deque[IndexedMessage] = deque()
        self._num_late = 0
        self._positions: dict[str, deque[int]] = defaultdict(deque)  # of the calls, by id
        for position, call in enumerate(self.calls):
            self._positions[call.id].append(position)

    def add_result(self, index: int, message: pb.Message, *, is_late: bool) -> None:
        """Adds a result to the call that has its id.

        A late result came after another turn's calls, and moves up to the turn of its own call.
        """
        positions = self._positions[message.tool_call_id]
        results = self._results[positions.popleft() if len(positions) > 1 else positions[0]]
        if not results and is_late:
            self._num_late += 1
        elif not results:
            self.messages.append(None)
        results.append((index, message))

    def add_result_without_id(self, index: int, message: pb.Message) -> None:
        self._without_id.append((index, message))
        self.messages.append(None)

    def in_order(self) -> Iterator[IndexedMessage]:
        results = self._results_in_order()
        for each in (*self.messages[:1], *[None] * self._num_late, *self.messages[1:]):
            yield each or next(results)

    def _results_in_order(self) -> Iterator[IndexedMessage]:
        """Yields the results in the order of their calls. Raises Refusal for a gap.

        A result without an id answers the first call that has no other result.
        """
        for position, call in enumerate(self.calls):
            if parts := self._results.get(position):
                index, first = parts[0]
                content = "\n".join(part.content for _, part in parts)
                yield (
                    index,
                    pb.Message(
                        role=first.role, content=content, tool_call_id=call.id, name=call.name
                    ),
                )
            elif self._without_id:
                yield self._without_id.popleft()
            else:
                raise bad_field(
                    ("messages", self._index, "tool_calls", position),
                    f"has no result, though a later "
                    f"call has; send one for the id {call.id[:_MAX_QUOTED_CHARS]!r}",
                )
        yield from self._without_id
