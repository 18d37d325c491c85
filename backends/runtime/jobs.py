"""The rows of a step that yield a token, as samplers take them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice, Token


class SamplingJob(NamedTuple):
    """One row of logits: the token after `position` is sampled or scored from it."""

    row: int
    slice_: Slice
    position: int

    @property
    def sampled(self) -> bool:
        """Whether the next token is drawn. If not, it is known and only scored."""
        return self.position >= self.slice_.sample_from

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens to report; None for no logprobs at all."""
        context: SequenceContext = self.slice_.context
        return (
            context.logprobs
            if self.position + 1 >= self.slice_.prompt_length
            else context.prompt_logprobs
        )


def jobs_of(step: Iterable[Slice]) -> list[SamplingJob]:
    """Return a job for each row of a step whose logits are wanted."""
    jobs = []
    row = 0
    for slice_ in step:
        positions = range(slice_.logits_from, slice_.logits_end)
        jobs += [
            SamplingJob(row + position - slice_.start, slice_, position) for position in positions
        ]
        row += slice_.end - slice_.start
    return jobs


def by_slice(step: Iterable[Slice], tokens: Iterable[Token]) -> list[list[Token]]:
    """Deal the jobs' tokens back out to their slices."""
    remaining = iter(tokens)
    return [list(islice(remaining, slice_.logits_end - slice_.logits_from)) for slice_ in step]
