"""Decides where a chain of blocks gets snapshots, and when a snapshot is no longer worth keeping.

A model with recurrent layers or sliding windows can resume a prompt only where its state was
saved. One snapshot takes as much memory as about a thousand tokens of KV, so a chain gets few.
A depth counts blocks: a snapshot at depth 3 has the state after the first 3 blocks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from prefixgate.internal.cache.hashing import reusable_blocks

_INTERVAL_TOKENS = 16_384  # An edit in a long prompt recomputes at most this much before the edit.
_KEPT_QUESTIONS = 2  # before and after the latest


class Role(IntEnum):
    """Why a snapshot is taken. A snapshot with several roles has the greatest."""

    TURN = auto()  # The conversation's next request will probably resume here.
    # It is just before or after a user's message, and must outlast the tool loop that follows. An
    # edit of the message resumes before it. The next message resumes after it, if the template then
    # drops the loop's thinking.
    QUESTION = auto()
    LASTING = auto()  # Other conversations may resume here.


class Hints(NamedTuple):
    """What the gateway knows of a chat's structure. A length of 0 means that it knows nothing."""

    instruction_tokens: int = 0  # the system prompt and the tools
    history_tokens: int = 0  # all but the opening of the answer, which a next turn may lack
    is_question: bool = False  # whether the history ends with a user's message


@dataclass(eq=False)
class Snapshot:
    role: Role
    num_uses: int = 0

    def use(self, is_question: bool) -> None:
        """Counts a request that resumes here. A second one shows that conversations fork here.

        Do not count a request that only repeats a prompt.
        """
        self.num_uses += 1
        if self.num_uses > 1:
            self.role = Role.LASTING
        elif is_question:
            self.role = max(self.role, Role.QUESTION)


class Plan(dict[int, Role]):
    """The snapshots that one request should take, by depth."""

    def add(self, depth: int, role: Role) -> None:
        if depth:
            self[depth] = max(role, self.get(depth, role))

    def add_branch(self, depth: int, resumed: Snapshot | None) -> None:
        """Adds the depth at which the prompt leaves a cached chain.

        After a conversation's own snapshot, the cause is usually an answer that came back changed.
        """
        self.add(depth, Role.TURN if resumed and resumed.role < Role.LASTING else Role.LASTING)


def interval_blocks(block_size: int) -> int:
    return max(1, _INTERVAL_TOKENS // block_size)


def plan_for(num_tokens: int, block_size: int, hints: Hints, interval: int, is_warm: bool) -> Plan:
    """Returns the snapshots for a prompt of `num_tokens`, with one every `interval` blocks."""
    end = num_tokens // block_size if is_warm else reusable_blocks(num_tokens, block_size)
    plan = Plan((depth, Role.LASTING) for depth in range(interval, end + 1, interval))
    plan.add(min(hints.instruction_tokens // block_size, end), Role.LASTING)
    history_role = Role.QUESTION if hints.is_question else Role.TURN
    plan.add(min(hints.history_tokens // block_size, end), history_role)
    plan.add(end, Role.LASTING if is_warm else Role.TURN)
    return plan


def superseded(snapshots: Mapping[int, Snapshot], resumed: int) -> list[int]:
    """Returns the depths of a chain's snapshots that its conversation has left behind.

    The latest request resumed at depth `resumed`. That snapshot stays, for an edit of the last
    message. If none were dropped, a chat would hold two or three snapshots for each of its turns.
    """
    questions = sorted(depth for depth, each in snapshots.items() if each.role is Role.QUESTION)
    return [
        depth
        for depth, each in snapshots.items()
        if depth < resumed and each.role < Role.LASTING
        if depth not in questions[-_KEPT_QUESTIONS:]
    ]
