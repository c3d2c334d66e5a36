"""Whose digest to compare with the index's next. The cost follows the tenants that are active."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable

CHECK_SECONDS = 2.0  # Well under a lease's life, which each check renews.
QUIET_PER_CHECK = 64


class Checks:
    """Every round checks the active tenants, and the quiet ones whose last check is oldest."""

    def __init__(self) -> None:
        self.due: OrderedDict[str, None] = OrderedDict()
        # Tenants that the index may hold something for, by their last check.
        self._known: OrderedDict[str, None] = OrderedDict()
        self._active: set[str] = set()

    @property
    def quiet_seconds(self) -> int:
        """How long a quiet tenant may wait for its check, beyond one round."""
        return int(len(self._known) // QUIET_PER_CHECK * CHECK_SECONDS)

    def note_activity(self, tenant: str) -> None:
        self._known.setdefault(tenant)
        self._active.add(tenant)

    def start_round(self, also: Iterable[str]) -> None:
        self.add([*self._active, *also])
        self._active.clear()
        self.add_quiet(QUIET_PER_CHECK)

    def add_quiet(self, count: int) -> None:
        self.add(list(itertools.islice(self._known, count)))

    def add(self, tenants: Iterable[str]) -> None:
        for tenant in tenants:
            self.due.setdefault(tenant)
            self._known.setdefault(tenant)
            self._known.move_to_end(tenant)

    def forget(self, tenant: str) -> None:
        self._known.pop(tenant, None)
