"""Drops the oldest turns of a conversation until it fits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeAlias

from backends.contract.messages import Message

Messages: TypeAlias = Sequence[Message]

STRATEGY = "drop_oldest_turns"
_ALWAYS_KEPT = ("system", "developer")


def newest_turns(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """Return the system messages and as many of the last turns as fit, but at least one.

    A turn starts with a user message, so a tool call never loses its result.
    Templates may write a turn differently by its place, so only whole candidates are measured:
    the entire conversation, then a logarithmic number of at most twice the turns that fit."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not starts or fits(messages):
        return messages

    def last(count: int) -> Messages:
        start = starts[-count]
        system = [message for message in messages[:start] if message["role"] in _ALWAYS_KEPT]
        return [*system, *messages[start:]]

    kept = 1
    while 2 * kept <= len(starts) and fits(last(2 * kept)):
        kept *= 2
    untried = range(kept + 1, min(2 * kept, len(starts) + 1))
    more = bisect_left(untried, True, key=lambda count: not fits(last(count)))
    return last(kept + more)
