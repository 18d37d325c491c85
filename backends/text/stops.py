"""Finds stop strings in streamed text."""

from __future__ import annotations

from collections.abc import Sequence


def unfinished_length(text: str, markers: Sequence[str]) -> int:
    """Return the length of the longest ending of `text` that starts a marker.

    Callers keep only that much, so each character is ruled out once.
    """
    longest = min(len(text), max(map(len, markers)) - 1)
    for length in range(longest, 0, -1):
        ending = text[-length:]
        if any(len(marker) > length and marker.startswith(ending) for marker in markers):
            return length
    return 0


class StopFilter:
    """Holds back what may turn out to be a stop string, and nothing else."""

    def __init__(self, stops: Sequence[str], *, keep_match: bool = False) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        self.match: str | None = None

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """Return the text that is now certain to be sent. A stop string sets `match`."""
        if not self._stops:
            return text
        text = self.flush() + text
        stops = [stop for stop in self._stops if may_stop and stop in text]
        if stops:
            # The one that is complete first, so that the result does not depend on the chunks.
            stop = min(stops, key=lambda stop: (text.find(stop) + len(stop), text.find(stop)))
            self.match = stop
            before = text[: text.find(stop)]
            return before + stop if self._keep_match else before
        ready = len(text) - unfinished_length(text, self._stops)
        self._held = text[ready:]
        return text[:ready]

    def flush(self) -> str:
        """Return the text that has been held back."""
        held = self._held
        self._held = ""
        return held
