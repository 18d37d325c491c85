"""Where a dialect keeps finished replies, for later requests to refer to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Record:
    route: str
    request: bytes
    # One event, in the framing of the route's dialect.
    result: bytes


class Archive(Protocol):
    """Only its owner finds a record."""

    def find(self, owner: str, name: str) -> Record | None:
        """Any thread may call it."""

    async def keep(self, owner: str, name: str, record: Record) -> bool:
        """False if there is no room."""

    def drop(self, owner: str, name: str) -> None: ...
