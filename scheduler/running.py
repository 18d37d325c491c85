"""The running sequences, and whose turn it is to give way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

from scheduler.pages import Pages
from scheduler.sequence import Sequence


class RunningSet:
    """In order of admission. An owner's oldest sequence never gives way to a newcomer, so every
    owner makes progress, and a busy cache does not turn into endless recomputing."""

    def __init__(self) -> None:
        self._all: dict[Sequence, None] = {}
        self._of_owner: dict[str, list[Sequence]] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._all)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._all

    @property
    def newest(self) -> Sequence:
        return next(reversed(self._all))

    @property
    def has_extras(self) -> bool:
        return len(self._all) > len(self._of_owner)

    def count_of(self, owner: str) -> int:
        return len(self._of_owner.get(owner, ()))

    def add(self, sequence: Sequence) -> None:
        self._all[sequence] = None
        self._of_owner.setdefault(sequence.owner, []).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        del self._all[sequence]
        self._of_owner[sequence.owner].remove(sequence)
        if not self._of_owner[sequence.owner]:
            del self._of_owner[sequence.owner]

    def first_to_give_way(self, pages: Pages) -> Sequence:
        """When the running sequences themselves have outgrown the cache."""
        several = [line for line in self._of_owner.values() if len(line) > 1]
        return max(several, key=partial(_blocks, pages))[-1] if several else self.newest

    def seat_for(self, owner: str) -> Sequence | None:
        """The sequence whose seat should go to this owner, if that makes shares more even."""
        longest = max(self._of_owner.values(), key=len)
        return longest[-1] if len(longest) > self.count_of(owner) + 1 else None

    def blocks_for(self, owner: str, needed: int, short: int, pages: Pages) -> list[Sequence]:
        """Sequences that free `short` blocks, or none if that would leave their owners with less
        than this one is to have. An owner's first sequence goes before all others' extras."""
        own = self._of_owner.get(owner)
        least_kept = _blocks(pages, own) + needed if own else 0
        lines = [list(line) for name, line in self._of_owner.items() if name != owner]
        held = [_blocks(pages, line) for line in lines]
        chosen = []
        while richer := [
            index
            for index, line in enumerate(lines)
            if len(line) > 1 and held[index] - len(pages.held(line[-1])) >= least_kept
        ]:
            richest = max(richer, key=held.__getitem__)
            chosen.append(sequence := lines[richest].pop())
            held[richest] -= len(pages.held(sequence))
        if _blocks(pages, chosen) < short:
            return []
        # A shared block comes free only with the last sequence that holds it.
        dropped: Counter[int] = Counter()
        for count, sequence in enumerate(chosen, 1):
            dropped.update(table := pages.held(sequence))
            short -= sum(dropped[block] == pages.pool.holders(block) for block in table)
            if short <= 0:
                return chosen[:count]
        return []


def _blocks(pages: Pages, sequences: list[Sequence]) -> int:
    return sum(len(pages.held(sequence)) for sequence in sequences)
