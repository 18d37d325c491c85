"""The one account of the memory that this process's models hold, or may yet come to hold."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from backends.runtime.machine import available_memory

_unload_another: ContextVar[Callable[[], bool]] = ContextVar("unload", default=lambda: False)


@dataclass(frozen=True)
class _Booking:
    size: int
    # The part that the system still counts as free, because no one has written to it.
    untouched: Callable[[], int]


class Ledger:
    def __init__(self) -> None:
        # For weights and caches together.
        self.limit: int | None = None
        self._bookings: dict[object, _Booking] = {}
        self._lock = threading.Lock()

    @property
    def booked(self) -> int:
        with self._lock:
            return sum(each.size for each in self._bookings.values())

    def book(self, owner: object, size: int, untouched: Callable[[], int]) -> None:
        with self._lock:
            self._bookings[id(owner)] = _Booking(size, untouched)

    def release(self, owner: object) -> None:
        with self._lock:
            self._bookings.pop(id(owner), None)

    def free(self) -> int:
        with self._lock:
            bookings = list(self._bookings.values())
        free = available_memory() - sum(each.untouched() for each in bookings)
        if self.limit is not None:
            free = min(free, self.limit - sum(each.size for each in bookings))
        return max(0, free)

    def free_for(self, weight_bytes: int, cache_bytes: int) -> int:
        """What is free once other models have made way, as far as they can and it helps."""
        if weight_bytes < self.free() + self.booked:
            make_room(lambda: self.free() >= weight_bytes + cache_bytes)
        return self.free()


LEDGER = Ledger()


def make_room(is_enough: Callable[[], bool]) -> None:
    while not is_enough() and _unload_another.get()():
        pass


@contextlib.contextmanager
def displacing(unload_another: Callable[[], bool]) -> Iterator[None]:
    """A model that this thread loads meanwhile may call it. False means that none is left."""
    token = _unload_another.set(unload_another)
    try:
        yield
    finally:
        _unload_another.reset(token)
