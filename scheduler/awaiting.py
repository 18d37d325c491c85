"""Tracks the sequences that wait for work on other threads, such as a grammar's next mask."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from scheduler.sequence import Sequence


class Awaiting:
    def __init__(self) -> None:
        self._awaits: dict[Sequence, Callable[[], Future[Any] | None]] = {}
        self._new_futures: list[Future[Any]] = []

    def add(self, sequence: Sequence) -> None:
        if sequence.awaits:
            self._awaits[sequence] = sequence.awaits
            self._note(sequence)

    def discard(self, sequence: Sequence) -> None:
        self._awaits.pop(sequence, None)

    def note_advanced(self, advanced: Iterable[Sequence]) -> None:
        """Note what these sequences await, now that they have a new token."""
        for sequence in advanced:
            if sequence in self._awaits:
                self._note(sequence)

    def take_new_futures(self) -> list[Future[Any]]:
        """Return the futures that have been noted since the last call."""
        futures = self._new_futures
        self._new_futures = []
        return futures

    def failures(self) -> dict[Sequence, Exception]:
        """Return the error of each sequence whose future has failed."""
        errors = {}
        for sequence, awaits in self._awaits.items():
            future = awaits()
            error = future.exception() if future and future.done() else None
            if isinstance(error, Exception):
                errors[sequence] = error
        return errors

    def _note(self, sequence: Sequence) -> None:
        future = self._awaits[sequence]()
        if future:
            self._new_futures.append(future)
