"""A circuit breaker: keeps requests off a backend that keeps failing."""

from __future__ import annotations

import time

from backends.contract.errors import RequestError


class Breaker:
    def __init__(self, failures: int, seconds: float) -> None:
        self._threshold, self._seconds = failures, seconds
        self._failures, self._failed_at = 0, 0.0

    @property
    def is_open(self) -> bool:
        """After its rest it lets requests through; one more failure opens it again."""
        tripped = self._failures >= self._threshold
        return tripped and time.monotonic() < self._failed_at + self._seconds

    def note(self, error: RequestError | None) -> None:
        if error is None:
            self._failures = 0
        elif error.status >= 500:
            self._failures, self._failed_at = self._failures + 1, time.monotonic()
