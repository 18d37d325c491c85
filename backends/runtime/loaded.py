"""A model that is loaded onto some hardware, ready for the scheduler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

from backends.contract.backend import BackendInfo
from backends.models.decoder import Decoder
from backends.models.ops import Attention
from backends.runtime.cross_cache import CrossCache
from backends.runtime.sizing import Sizes
from backends.weights.tensors import StoredTensor
from scheduler.cache.coordinator import CopyBlock
from scheduler.cache.offload import Region
from scheduler.step import Drafter, Runner


class ClosableRunner(Runner, Protocol):
    def close(self) -> None:
        """End its threads and processes, and give its memory back."""


@dataclass(frozen=True)
class LoadedRunner:
    """A runner, with its sizes and what a server reports about it."""

    runner: ClosableRunner
    sizes: Sizes
    vocabulary: int
    description: str
    fingerprint: str
    exact: bool
    details: Mapping[str, Any]
    # Why this is the CPU where a GPU was wanted.
    fallback_reason: str | None = None
    # The runner that has taken over from this one, if any. Neither call may block.
    successor: Callable[[], LoadedRunner | None] = lambda: None
    problem: Callable[[], str | None] = lambda: None
    # The memory of the cache, where this process can read and write it.
    regions: Mapping[str, Region] = field(default_factory=dict)
    drafter: Drafter | None = None
    cross_cache: CrossCache | None = None

    @property
    def copy_block(self) -> CopyBlock | None:
        """The function that copies a block, if this process can reach the cache's memory."""
        return partial(_copy_block, self.regions) if self.regions else None

    @cached_property
    def info(self) -> BackendInfo:
        scheduler = self.sizes.scheduler
        groups = {kind.name: count for kind, count in scheduler.cache_groups.items()}
        limits = asdict(replace(scheduler, cache_groups={}))
        return BackendInfo(
            description=self.description,
            context_length=self.sizes.context_length,
            fingerprint=self.fingerprint,
            exact=self.exact,
            fallback_reason=self.fallback_reason,
            details={
                **self.details,
                "kv_blocks": scheduler.blocks,
                "kv_tokens": scheduler.blocks * scheduler.block_size,
                "scheduler": limits | {"blocks": scheduler.blocks, "cache_groups": groups},
            },
        )


def _copy_block(regions: Mapping[str, Region], group: str, source: int, target: int) -> None:
    regions[group][target][:] = regions[group][source]


def weight_formats(tensors: Iterable[StoredTensor]) -> str:
    """Name the matrices' formats, the largest share first, as in `q4_k+q6_k`."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if len(tensor.shape) > 1:
            sizes[tensor.format.lower()] += tensor.nbytes
    return "+".join(name for name, _ in sizes.most_common())


def rope_form(decoder: Decoder, sizes: Sizes) -> str:
    """Return the fingerprint's mark for a context so short that LongRoPE turns otherwise."""
    ropes = (op.rope for op in decoder.ops_of_type(Attention) if op.rope)
    return "-shortrope" if any(sizes.context_length <= rope.short_length for rope in ropes) else ""
