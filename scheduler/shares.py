"""How much of a limited resource one client may hold.

Of several clients, each may use at most half of what the others leave. With a capacity of 8, the
first client may take 4, a second one then 2, and a third 1. So a newcomer still finds room.
"""

from __future__ import annotations

from collections import Counter

from scheduler.arithmetic import ceil_div


def share_of(capacity: int, held_by_others: int, *, is_shared: bool) -> int:
    """Return the most that one client may hold. Unless the resource `is_shared`, that is all."""
    left = capacity - held_by_others
    if not is_shared:
        return left
    # Rounded up, or nobody could use the last unit.
    return ceil_div(left, 2)


class Shares:
    """Counts what each client holds of one resource. It has no lock of its own."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.total = 0
        self._held: Counter[str] = Counter()

    @property
    def free(self) -> int:
        return self.capacity - self.total

    def held_by(self, client_id: str) -> int:
        return self._held[client_id]

    def allows(self, client_id: str, amount: int, *, is_shared: bool) -> bool:
        """Return whether the client would be within its share with `amount` more."""
        held = self._held[client_id]
        share = share_of(self.capacity, self.total - held, is_shared=is_shared)
        return held + amount <= share

    def add(self, client_id: str, amount: int) -> None:
        """Count `amount` more for the client, without a check. A negative one is given back."""
        self._held[client_id] += amount
        self.total += amount
