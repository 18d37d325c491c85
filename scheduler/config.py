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
