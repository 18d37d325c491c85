"""A circuit breaker: keeps requests off a backend that keeps failing."""

from __future__ import annotations

import time


class Breaker:
    """Opens for `seconds` after `failures` in a row. After that, one more opens it again."""

    def __init__(self, failures: int, seconds: float) -> None:
        self._threshold = failures
        self._seconds = seconds
        self._failures = 0
        self._failed_at = 0.0

    @property
    def is_open(self) -> bool:
        has_tripped = self._failures >= self._threshold
        return has_tripped and time.monotonic() < self._failed_at + self._seconds

    def note_success(self) -> None:
        self._failures = 0

    def note_failure(self) -> None:
        self._failures += 1
        self._failed_at = time.monotonic()
