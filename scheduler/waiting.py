"""The queue of waiting sequences, in which clients take turns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from scheduler.sequence import Sequence


class WaitingQueue:
    """One queue for each client, in the order of the clients' turns."""

    def __init__(self) -> None:
        self._queues: OrderedDict[str, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for queue in self._queues.values() for sequence in queue)

    def heads(self) -> list[Sequence]:
        """Return each client's next sequence."""
        return [next(iter(queue)) for queue in self._queues.values()]

    def count_of(self, share_id: str) -> int:
        return len(self._queues.get(share_id, ()))

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        queue = self._queues.setdefault(sequence.share_id, OrderedDict())
        queue[sequence] = None
        self._count += 1
        if first:
            queue.move_to_end(sequence, last=False)
            self._queues.move_to_end(sequence.share_id, last=False)

    def discard(self, sequence: Sequence) -> None:
        queue = self._queues.get(sequence.share_id)
        if queue is None or sequence not in queue:
            return
        del queue[sequence]
        self._count -= 1
        if not queue:
            del self._queues[sequence.share_id]

    def take(self, sequence: Sequence) -> None:
        """Remove a sequence whose turn it was. Its client goes to the back."""
        self._queues.move_to_end(sequence.share_id)
        self.discard(sequence)
