"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Sequence


def unfinished_length(text: str, markers: Sequence[str]) -> int:
    """How much of the end of `text` could be the start of a marker. Callers keep only that much,
    so each character is ruled out once."""
    for length in range(min(len(text), max(map(len, markers)) - 1), 0, -1):
        ending = text[-length:]
        if any(len(marker) > length and marker.startswith(ending) for marker in markers):
            return length
    return 0


class StopFilter:
    """Holds back what may turn out to be a stop string, and nothing else."""

    def __init__(self, stops: Sequence[str], *, keep_match: bool = False) -> None:
        self._stops, self._keep_match = stops, keep_match
        self._held = ""
        self.match: str | None = None

    def push(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        starts = [(text.find(stop), stop) for stop in self._stops if may_stop and stop in text]
        if starts:
            # The one that is complete first, so that the result does not depend on the pieces.
            start, self.match = min(starts, key=lambda found: (found[0] + len(found[1]), found[0]))
            return text[: start + self._keep_match * len(self.match)]
        ready = len(text) - unfinished_length(text, self._stops)
        self._held = text[ready:]
        return text[:ready]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
