"""What the scheduler knows of a grammar or a thinking budget: that it masks a sequence's tokens."""

from __future__ import annotations

from array import array
from typing import NamedTuple, Protocol


class DraftWanted(NamedTuple):
    """What a guide may draft for the next step."""

    # The drafter's tokens. A guide keeps those that it allows, and adds any that it forces.
    guess: array[int]
    most_tokens: int
    # It starts no further mask after this time.
    seconds: float


NO_DRAFT = DraftWanted(array("i"), most_tokens=0, seconds=0)


class Guide(Protocol):
    """Makes a sequence's masks: one for its next token, and one after each drafted token.

    That takes time, so its draft is chosen at the end of the step before.
    """

    def look_ahead(self, wanted: DraftWanted) -> None:
        """Start on the next step's masks. This is due after each step that gave new tokens."""

    def draft(self) -> array[int]:
        """Return the drafted tokens that have their masks."""

    @property
    def is_foreseeable(self) -> bool:
        """Whether a mask that was made ahead for the next token is sure to be the right one."""
