"""The queue of waiting sequences, in which owners take turns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from scheduler.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._lines: OrderedDict[str, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._lines.values() for sequence in line)

    def heads(self) -> list[Sequence]:
        """Each owner's next sequence."""
        return [next(iter(line)) for line in self._lines.values()]

    def count_of(self, owner: str) -> int:
        return len(self._lines.get(owner, ()))

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        line = self._lines.setdefault(sequence.owner, OrderedDict())
        line[sequence] = None
        self._count += 1
        if first:
            line.move_to_end(sequence, last=False)
            self._lines.move_to_end(sequence.owner, last=False)

    def discard(self, sequence: Sequence) -> None:
        if sequence in (line := self._lines.get(sequence.owner, OrderedDict())):
            del line[sequence]
            self._count -= 1
            if not line:
                del self._lines[sequence.owner]

    def take(self, sequence: Sequence) -> None:
        """Remove a sequence whose turn it was; its owner goes to the back."""
        self._lines.move_to_end(sequence.owner)
        self.discard(sequence)
