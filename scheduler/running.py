"""The running sequences, and which of them to preempt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from scheduler.cache.paged import PagedManager
from scheduler.sequence import Sequence


class RunningSet:
    """The running sequences, in order of admission.

    A client's oldest sequence is never preempted for a newcomer. So every client makes progress,
    and a busy cache does not turn into endless recomputing.
    """

    def __init__(self) -> None:
        self._all: dict[Sequence, None] = {}
        self._by_client: dict[str, list[Sequence]] = {}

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
    def has_preemptible(self) -> bool:
        """Whether any client runs more than its oldest sequence."""
        return len(self._all) > len(self._by_client)

    def count_of(self, share_id: str) -> int:
        return len(self._by_client.get(share_id, ()))

    def add(self, sequence: Sequence) -> None:
        self._all[sequence] = None
        self._by_client.setdefault(sequence.share_id, []).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        del self._all[sequence]
        of_client = self._by_client[sequence.share_id]
        of_client.remove(sequence)
        if not of_client:
            del self._by_client[sequence.share_id]

    def victim_for_growth(self, group: PagedManager) -> Sequence:
        """Choose a sequence to preempt, when the running ones have outgrown a cache group."""
        with_several = [sequences for sequences in self._by_client.values() if len(sequences) > 1]
        if not with_several:
            return self.newest
        largest = max(with_several, key=lambda sequences: _count_blocks(group, sequences))
        return largest[-1]

    def victim_for_batch_slot(self, share_id: str) -> Sequence | None:
        """Choose a sequence whose batch slot goes to this client, if that evens out the shares."""
        most = max(self._by_client.values(), key=len)
        if len(most) > self.count_of(share_id) + 1:
            return most[-1]
        return None

    def victims_for_blocks(
        self, share_id: str, group: PagedManager, *, needed: int, missing: int
    ) -> list[Sequence]:
        """Choose sequences that free the `missing` ones of the blocks `needed` by a client.

        Return none if that would leave their clients with fewer blocks than this one is to have.
        """
        own = self._by_client.get(share_id)
        # A client's first sequence goes before all that others run beyond their first.
        least_kept = _count_blocks(group, own) + needed if own else 0
        victims = self._preemptible(share_id, group, least_kept)
        if _count_blocks(group, victims) < missing:
            return []
        # A shared block comes free only with the last sequence that holds it.
        released: Counter[int] = Counter()
        for count, victim in enumerate(victims, 1):
            blocks = group.held(victim)
            released.update(blocks)
            missing -= sum(released[block] == group.pool.ref_count(block) for block in blocks)
            if missing <= 0:
                return victims[:count]
        return []

    def _preemptible(self, share_id: str, group: PagedManager, least_kept: int) -> list[Sequence]:
        """List other clients' sequences, each the newest of whoever then holds the most blocks.

        Every client keeps its oldest sequence, and at least `least_kept` blocks.
        """
        remaining = {
            other: list(sequences)
            for other, sequences in self._by_client.items()
            if other != share_id
        }
        held = {other: _count_blocks(group, sequences) for other, sequences in remaining.items()}

        def can_spare_one(other: str) -> bool:
            sequences = remaining[other]
            kept = held[other] - len(group.held(sequences[-1]))
            return len(sequences) > 1 and kept >= least_kept

        victims = []
        while candidates := [other for other in remaining if can_spare_one(other)]:
            largest = max(candidates, key=lambda other: held[other])
            victim = remaining[largest].pop()
            held[largest] -= len(group.held(victim))
            victims.append(victim)
        return victims


def _count_blocks(group: PagedManager, sequences: list[Sequence]) -> int:
    return sum(len(group.held(sequence)) for sequence in sequences)
