"""A model that is loaded onto some hardware, ready for the scheduler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from backends.local.sizing import Sizes
from backends.models.tensors import StoredTensor
from scheduler.step import Runner


class ClosableRunner(Runner, Protocol):
    def close(self) -> None: ...


@dataclass(frozen=True)
class Placement:
    runner: ClosableRunner
    sizes: Sizes
    vocabulary: int
    description: str
    # The hardware, weight format and tensor-parallel size, for the fingerprint.
    arithmetic: str
    exact: bool
    details: Mapping[str, Any]


def weight_formats(tensors: Iterable[StoredTensor]) -> str:
    """Such as `q4_k+q6_k`, with the largest share first."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if len(tensor.shape) > 1:
            sizes[tensor.format.lower()] += tensor.nbytes
    return "+".join(name for name, _ in sizes.most_common())
