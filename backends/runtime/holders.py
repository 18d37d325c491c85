"""Counts those who share something that must be closed."""

from __future__ import annotations

import threading


class Holders:
    """Its maker is the first holder. Any thread may call it."""

    def __init__(self) -> None:
        self._count = 1
        self._lock = threading.Lock()

    def add(self) -> bool:
        """Count one more, or return False if the last has left already."""
        with self._lock:
            if not self._count:
                return False
            self._count += 1
            return True

    def remove(self) -> bool:
        """Count one less, and return whether that was the last."""
        with self._lock:
            self._count -= 1
            return not self._count
