"""The rows of a step that yield a token, as samplers take them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice, Token


class Job(NamedTuple):
    row: int
    piece: Slice
    position: int

    @property
    def sampled(self) -> bool:
        """If not, the next token is known and only scored."""
        return self.position >= self.piece.sample_from

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens to report; None for no logprobs at all."""
        context: SequenceContext = self.piece.context
        return (
            context.logprobs
            if self.position + 1 >= self.piece.prompt_length
            else context.prompt_logprobs
        )


def jobs_of(step: Iterable[Slice]) -> list[Job]:
    jobs, row = [], 0
    for piece in step:
        positions = range(piece.logits_from, piece.logits_end)
        jobs += [Job(row + position - piece.start, piece, position) for position in positions]
        row += piece.end - piece.start
    return jobs


def by_slice(step: Iterable[Slice], tokens: Iterable[Token]) -> list[list[Token]]:
    remaining = iter(tokens)
    return [list(islice(remaining, piece.logits_end - piece.logits_from)) for piece in step]
