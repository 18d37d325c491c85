"""The seam between the scheduler and the hardware: what a step asks for and gets back."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Any, Protocol

from scheduler.config import SchedulerConfig

# In place of a slot: the state before the first token.
NO_STATE = -1


@dataclass(slots=True)
class Token:
    """A sampled or scored token. Logprobs are the model's raw distribution."""

    id: int
    logprob: float | None = None
    rank: int | None = None
    top: tuple[tuple[int, float], ...] = ()
    probed: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class Slice:
    """One sequence's share of a step: compute positions `start` to `end`.

    Positions from `logits_from` on yield one token each. Before `sample_from` that is the
    known next token with its score; from there on it is sampled.

    `states` has (position, slot) pairs from `start` to `end`. Recurrent layers read the first slot,
    and leave their state as of each further position in that one's slot.

    `ahead` will be this sequence's slice of the next step, unless it is released or this step
    fails. Its one token is the one that this step samples. A runner may start on it at once.
    """

    tokens: array[int]
    prompt_length: int
    start: int
    end: int
    logits_from: int
    logits_end: int
    sample_from: int
    block_table: array[int]
    context: Any
    window_table: array[int] | None = None
    states: tuple[tuple[int, int], ...] = ()
    ahead: Slice | None = None


class StepTooLargeError(Exception):
    """The runner ran out of memory. The step is tried again, smaller."""


class CacheLostError(Exception):
    """The runner now has the empty cache of `config`. All sequences are computed again."""

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__("the KV cache was replaced")
        self.config = config


class Runner(Protocol):
    def execute(self, step: list[Slice]) -> list[list[Token]]:
        """Run one step. In each layer, write all slices' KV before any slice attends:
        a slice may read blocks that a neighbour fills in the same step."""

    def release(self, context: Any) -> None:
        """A sequence has ended or was preempted: drop whatever is kept for it. Must not fail."""
