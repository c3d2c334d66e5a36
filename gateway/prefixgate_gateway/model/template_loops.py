"""Lets a template's loop go on from where it was in an earlier rendering.

Take a chat of 200 messages that gains two more. `{% for message in messages %}` would print the
same text for the first 199, so the loop prints that text as it was, and starts at the 200th.

A template is a program, so this is allowed only if the skipped iterations would read exactly what
they read before. loop_rewriting.py finds in a loop's source all that its body can read, and `Loop`
compares those values when it runs. If one differs, the loop runs whole.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jinja2.runtime import LoopContext, Macro

from prefixgate_gateway.model.template_values import (
    Namespace,
    attributes_of,
    is_plain,
    is_same,
    num_same,
    size_of,
)

_CHECKPOINTS = 4  # for a loop's last items, so that its last few may be edited
_EVERYTHING = sys.maxsize
_ITEMS = ""  # stands for the name of a loop's own list


class _Checkpoint(NamedTuple):
    """A loop's state before one of its iterations."""

    iteration: int
    num_read: int  # The iterations before it read at most this many items of each list.
    num_chars: int  # that they printed
    namespaces: Mapping[str, Mapping[str, object]]


@dataclass(slots=True)
class _Run:
    """What one run of a loop could read, and its checkpoints."""

    start: int  # in the rendering's text
    values: dict[str, object]
    lists: dict[str, Sequence[object]]  # its items, and the lists that its body only indexes
    namespaces: dict[str, dict[str, object]]
    checkpoints: list[_Checkpoint] = field(default_factory=list)


@dataclass(slots=True)
class Trace:
    """One rendering's text and loops, from which a later rendering can go on."""

    text: str = ""
    num_chars: int = 0  # printed so far
    runs: dict[int, _Run] = field(default_factory=dict)  # by the loop's number

    def size_beside(self, given: Iterable[object]) -> int:
        """Returns the bytes that the loops keep, but for the values that the template was given."""
        kept = [(r.values, r.lists, r.namespaces, r.checkpoints) for r in self.runs.values()]
        return size_of(kept, {*map(id, given)})


# The rendering under way, and the earlier one.
traces: ContextVar[tuple[Trace, Trace]] = ContextVar("traces")


class Loop:
    """One loop in one rendering."""

    def __init__(
        self, items: Any, number: int, values: dict[str, Any], indexed: tuple[str, ...]
    ) -> None:
        """`values` has all variables that the body reads, of which it only indexes `indexed`."""
        self.text = ""  # of the skipped iterations
        self.items = items  # to iterate over
        self._trace, earlier = traces.get()
        self._next_checkpoint = _EVERYTHING
        self._first = self._num_read = 0
        self._namespaces = {name: v for name, v in values.items() if isinstance(v, Namespace)}
        is_aliased = len({*map(id, self._namespaces.values())}) < len(self._namespaces)
        if is_aliased or not isinstance(items, list | tuple | range):
            return
        lists = {name: values[name] for name in indexed if isinstance(values[name], list)}
        self._run = self._trace.runs[number] = _Run(
            self._trace.num_chars,
            values={
                n: v for n, v in values.items() if n not in lists and n not in self._namespaces
            },
            lists=lists | {_ITEMS: items},
            namespaces=self._copy_namespaces(),
        )
        self._next_checkpoint = max(1, len(items) - _CHECKPOINTS)
        if (run := earlier.runs.get(number)) and (checkpoints := self._valid_checkpoints(run)):
            end = run.start + checkpoints[-1].num_chars
            self._resume(checkpoints, earlier.text[run.start : end])

    def skips(self, context: LoopContext) -> bool:
        """Begins an iteration. Returns True for the one item that is only a `loop.previtem`."""
        if self._first:
            context.index0, self._first = self._first - 1, 0
            return True
        if context.index0 >= self._next_checkpoint:
            self._add_checkpoint(context.index0)
        return False

    def note_index(self, container: object, index: object) -> object:
        """Notes that the body reads this item of a variable, and returns `index`."""
        if isinstance(container, list):
            num_read = index + 1 if isinstance(index, int) and index >= 0 else _EVERYTHING
            self._num_read = max(self._num_read, num_read)
        return index

    def _valid_checkpoints(self, earlier: _Run) -> list[_Checkpoint]:
        """Returns the earlier run's checkpoints that this run would reach in the same state."""
        run = self._run
        if not (
            run.lists.keys() == earlier.lists.keys()
            and is_same(run.values, earlier.values)
            and is_same(run.namespaces, earlier.namespaces)
        ):
            return []
        num_unchanged = _EVERYTHING
        for name, items in run.lists.items():
            count = num_same(items, earlier.lists[name])
            if not count == len(items) == len(earlier.lists[name]):
                num_unchanged = min(num_unchanged, count)
        return [each for each in earlier.checkpoints if each.num_read <= num_unchanged]

    def _resume(self, checkpoints: list[_Checkpoint], text: str) -> None:
        self._first, self._num_read, _, namespaces = checkpoints[-1]
        self.text, self.items = text, self.items[self._first - 1 :]
        for name, attributes in namespaces.items():
            attributes_of(self._namespaces[name]).update(attributes)
        self._run.checkpoints = [c for c in checkpoints if c.iteration >= self._next_checkpoint]
        self._next_checkpoint = max(self._next_checkpoint, self._first + 1)

    def _add_checkpoint(self, iteration: int) -> None:
        num_read = max(self._num_read, iteration + 1)  # `loop.last` looks at the next item.
        num_chars = self._trace.num_chars - self._run.start
        if is_plain(namespaces := self._copy_namespaces()):
            self._run.checkpoints.append(_Checkpoint(iteration, num_read, num_chars, namespaces))

    def _copy_namespaces(self) -> dict[str, dict[str, object]]:
        return {name: attributes_of(each).copy() for name, each in self._namespaces.items()}


FILTERS = {
    "_loop": Loop,
    "_text": lambda loop: loop.text,
    "_items": lambda loop: loop.items,
    "_skips": Loop.skips,
    "_note_index": Loop.note_index,
    "_unless_macro": lambda value: Macro if isinstance(value, Macro) else value,
}
