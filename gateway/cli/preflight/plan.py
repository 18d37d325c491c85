"""The combinations to try, and which of them can run side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from backends.contract.errors import StartupError

SWEPT = ("tensor_parallel_size", "max_num_seqs")


@dataclass(frozen=True)
class Combination:
    tensor_parallel_size: int
    max_num_seqs: int
    gpus: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"tp{self.tensor_parallel_size}_mns{self.max_num_seqs}"


def parse_counts(flag: str, text: str) -> list[int]:
    try:
        counts = [int(word) for word in text.split(",")]
    except ValueError:
        counts = [0]
    if min(counts) < 1:
        raise StartupError(f"{flag} takes positive numbers, such as 1,2, not {text!r}")
    return list(dict.fromkeys(counts))


def plan_waves(combinations: Sequence[Combination], gpus: Sequence[str]) -> list[list[Combination]]:
    """Group runs into waves in which no two share a GPU. Without GPUs, a wave is one run."""
    waves: list[list[Combination]] = []
    for combination in combinations:
        size = combination.tensor_parallel_size
        for wave in waves:
            taken = sum(planned.tensor_parallel_size for planned in wave)
            if taken + size <= len(gpus):
                wave.append(replace(combination, gpus=tuple(gpus[taken : taken + size])))
                break
        else:
            waves.append([replace(combination, gpus=tuple(gpus[:size]))])
    return waves
