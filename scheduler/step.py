"""The seam between the scheduler and the hardware: what a step asks for and gets back."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from scheduler.config import SchedulerConfig

# In place of a slot: the state before the first token.
NO_STATE = -1

# Pairs of a position and a slot. Recurrent layers read their state from the first pair's slot,
# and leave their state as of each further position in that pair's slot.
StatePath: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(slots=True)
class Token:
    """A sampled or scored token. Logprobs are the model's raw distribution."""

    id: int
    logprob: float | None = None
    rank: int | None = None
    top: tuple[tuple[int, float], ...] = ()
    probed: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class Pooled:
    """The vector of a prompt that is embedded or reranked. The scheduler passes it on unread."""

    values: Any


# What a step yields for one slice. Only the last slice of a prompt can yield its vector.
SliceResult: TypeAlias = list[Token] | Pooled


@dataclass(slots=True, kw_only=True)
class Slice:
    """One sequence's part of a step: compute its positions from `start` to `end`."""

    tokens: array[int]
    prompt_length: int
    start: int
    end: int
    # Each position from `logits_from` to `logits_end` yields one `Token`. Before `sample_from`
    # that is the known next token with its score. From there on it is sampled.
    logits_from: int
    logits_end: int
    sample_from: int
    # One for each cache group that has blocks, in the order of `SchedulerConfig.cache_groups`.
    block_tables: tuple[array[int], ...]
    # The sequence's `context`, which only the runner reads.
    context: Any
    states: StatePath = ()
    # This sequence's slice of the next step, unless it is released or this step fails. Its one
    # token is the one that this step samples. A runner may start on it at once.
    ahead: Slice | None = None


class StepTooLargeError(Exception):
    """The runner ran out of memory. The step is tried again, smaller."""


class CacheLostError(Exception):
    """The runner now has the empty cache of `config`. All sequences are computed again."""

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__("the KV cache was replaced")
        self.config = config


class Runner(Protocol):
    def execute(self, step: list[Slice]) -> Sequence[SliceResult]:
        """Run one step, and return each slice's tokens or vector.

        In each layer, write all slices' keys and values before any slice attends: a slice may
        read blocks that a neighbour fills in the same step.
        """

    def release(self, context: Any) -> None:
        """Drop what is kept for a sequence that has ended or was preempted. Must not fail."""


class Drafter(Protocol):
    """A small model in a runner that never runs ahead. It keeps its part of the runner's cache."""

    def draft(self, step: list[Slice]) -> list[int]:
        """Compute one position of each slice, and guess the token after it.

        A sequence's first slice after a step starts at the first position that is not computed.
        """
