"""Bounds how much of something all threads have in use at once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class Budget:
    """Nobody takes more than `largest_share`, so small users pass beside a large one."""

    def __init__(self, capacity: int, largest_share: int) -> None:
        self._free, self._largest_share = capacity, largest_share
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def using(self, amount: int) -> Iterator[None]:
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
