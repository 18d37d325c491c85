"""Bounds how much of a resource all threads together have in use."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class Budget:
    """A semaphore for amounts, such as bytes.

    No thread is charged more than `largest_share`, so small amounts pass beside a large one.
    """

    def __init__(self, capacity: int, largest_share: int) -> None:
        self._free = capacity
        self._largest_share = largest_share
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def using(self, amount: int) -> Iterator[None]:
        """Wait until `amount` is free, and hold it."""
        amount = min(amount, self._largest_share)
        with self._changed:
            self._changed.wait_for(lambda: amount <= self._free)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()
