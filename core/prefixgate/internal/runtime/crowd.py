"""Decides whom to drop when a limit is reached, so that a flood displaces only itself."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)


class Crowd(Generic[Member]):
    def __init__(self) -> None:
        self._parties: dict[str, dict[Member, None]] = {}  # each in order of arrival
        self._party_of: dict[Member, str] = {}

    def __len__(self) -> int:
        return len(self._party_of)

    def size_of(self, party: str) -> int:
        return len(self._parties.get(party, ()))

    def add(self, member: Member, party: str) -> None:
        self.discard(member)
        self._party_of[member] = party
        self._parties.setdefault(party, {})[member] = None

    def discard(self, member: Member) -> None:
        if (party := self._party_of.pop(member, None)) is not None:
            del self._parties[party][member]
            if not self._parties[party]:
                del self._parties[party]

    def pop(self) -> Member:
        """Removes and returns the earliest member of the largest party."""
        member = next(iter(max(self._parties.values(), key=len)))
        self.discard(member)
        return member
