"""What the scheduler asks of each cache group, whatever its kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from scheduler.cache.kinds import CacheKind
from scheduler.cache.pool import BlockPool
from scheduler.config import SchedulerConfig
from scheduler.sequence import Sequence
from scheduler.stats import Stats


class CacheKey(NamedTuple):
    """Names a cached block or snapshot."""

    group: str
    digest: bytes


class PrefixMatch(NamedTuple):
    """How much of a prompt is cached, counted in blocks."""

    # The leading blocks that the paged group has.
    matched: int
    # The most of those after which every group has what the next token needs.
    resumable: int


# Tells whether a group has the item with a hash: in memory, or perhaps on a disk.
Lookup: TypeAlias = Callable[[bytes], bool]


class CacheManager(ABC):
    """Keeps the books of one cache group. Its methods are in the order of a sequence's life."""

    def __init__(self, kind: CacheKind, config: SchedulerConfig) -> None:
        self.name = kind.name
        self.pool = BlockPool(config.cache_groups[kind])
        self._config = config
        self._block_size = config.block_size

    @abstractmethod
    def resume_points(
        self, hashes: list[bytes], counts: Iterable[int], is_cached: Lookup
    ) -> Iterable[int]:
        """Keep those counts of blocks after which this group could go on computing."""

    @abstractmethod
    def hashes_to_reuse(self, hashes: list[bytes], match: PrefixMatch) -> list[bytes]:
        """Return the hashes of the items that a sequence with this match starts from."""

    def will_hold(self, digest: bytes) -> bool:
        """Tell whether an item is cached, or will be after this step."""
        return self.pool.holds(digest)

    def can_start(self, reused: list[bytes]) -> bool:
        """Tell whether a sequence can start from these items in this step."""
        return True

    @abstractmethod
    def start(self, sequence: Sequence, cached: list[int]) -> None:
        """Give a newly admitted sequence the items that it reuses."""

    @abstractmethod
    def room_for_drafts(self, sequence: Sequence) -> int:
        """Return how many drafted tokens could follow the sequence's own."""

    @abstractmethod
    def reserve(self, sequence: Sequence, length: int) -> None:
        """Allocate what the sequence needs to be computed up to `length` in this step."""

    @abstractmethod
    def publish(self, sequence: Sequence, end: int) -> None:
        """Offer later sequences what this step will compute, up to `end`."""

    @abstractmethod
    def advance(self, sequence: Sequence, computed: int, accepted: int) -> None:
        """Take a step's results up to `computed`. The last `accepted` tokens were drafted."""

    @abstractmethod
    def end_step(self, *, succeeded: bool) -> None:
        """Trust what the step published, or withdraw it if the step failed."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Release all that a sequence holds."""

    @abstractmethod
    def report(self, stats: Stats) -> None:
        """Write this group's usage into `stats`."""
