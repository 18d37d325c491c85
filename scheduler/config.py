"""The scheduler's limits."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    blocks: int
    block_size: int = 16
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    max_waiting: int = 512
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    max_pause_seconds: float = 0.25
    # Layers that see only the last `window` positions have blocks of their own, if it is set.
    window: int = 0
    window_blocks: int = 0
    # Slots for the state of recurrent layers: one for each running sequence, and snapshots.
    states: int = 0
    snapshot_interval: int = 1024
    # For a runner that takes `Slice.ahead`: the rows whose bookkeeping takes as long as a step.
    run_ahead_after: int = 0


def window_span(window: int, step_tokens: int, block_size: int) -> int:
    """The most window blocks that one sequence needs at a time."""
    return -(-(window - 1 + step_tokens) // block_size) + 1
