"""The scheduler's limits."""

from collections.abc import Mapping
from dataclasses import dataclass

from scheduler.cache.kinds import PAGED, CacheKind

# Positions in a block. The kernels of every runner are built for this number.
BLOCK_SIZE = 16


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    # The number of blocks or slots in each cache group. The first group is always `PAGED`.
    cache_groups: Mapping[CacheKind, int]
    block_size: int = BLOCK_SIZE
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    max_waiting: int = 512
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    # How long a chunk of someone's prompt may hold up a running stream.
    max_pause_seconds: float = 0.25
    # Positions between the regular snapshots of a recurrent state.
    snapshot_interval: int = 1024
    # For a runner that takes `Slice.ahead`, and else 0: how many rows' bookkeeping takes as long as
    # one pass over the weights. Running ahead starts after that many rows of plain decodes.
    run_ahead_after: int = 0

    @property
    def blocks(self) -> int:
        """The blocks of the paged group, which bound the length of a sequence."""
        return self.cache_groups[PAGED]
