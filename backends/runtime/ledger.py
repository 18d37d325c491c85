"""The one account of the memory that this process's models hold, or may yet come to hold."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

from backends.runtime.machine import available_memory


@dataclass(frozen=True)
class _Booking:
    size: int
    # The part that the system still counts as free, because no one has written to it.
    untouched: Callable[[], int]


class Ledger:
    """Counts caches at their full size, which the system sees only as they fill."""

    name = "main memory"

    def __init__(self) -> None:
        # The `memory_limit` setting, for weights and caches together.
        self.limit: int | None = None
        # Held from asking what is free until booking some of it.
        self.allotting = threading.Lock()
        self._bookings: dict[object, _Booking] = {}
        self._lock = threading.Lock()

    @property
    def booked(self) -> int:
        with self._lock:
            return sum(booking.size for booking in self._bookings.values())

    def book(self, holder: object, size: int, untouched: Callable[[], int]) -> None:
        with self._lock:
            self._bookings[id(holder)] = _Booking(size, untouched)

    def release(self, holder: object) -> None:
        with self._lock:
            self._bookings.pop(id(holder), None)

    def free(self) -> int:
        """Return the bytes that another model could take."""
        with self._lock:
            bookings = list(self._bookings.values())
        free = available_memory() - sum(booking.untouched() for booking in bookings)
        if self.limit is not None:
            free = min(free, self.limit - sum(booking.size for booking in bookings))
        return max(0, free)

    def capacity(self) -> int:
        return self.free() + self.booked


LEDGER = Ledger()
