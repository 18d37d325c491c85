"""Learns how often one sequence's guesses are right. No sequence learns from another's."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, repeat
from operator import mul

from scheduler.sequence import Match

# Matches are judged in classes, which these lengths divide.
_MATCH_LENGTHS = (4, 8, 16, 32)
# First guesses for a token after a match of each class, and for a drafter's token. Each counts as
# much as this many trials.
_FIRST_MATCH_RATES = (0.3, 0.55, 0.75, 0.9, 0.95)
_FIRST_DRAFTER_RATE = 0.7
_FIRST_TRIALS = 3
# What is left of the earlier trials after a new one.
_KEPT_PER_TRIAL = 0.96
# A drafter is judged only when it runs. While it rests its trials fade, so it gets another try.
_KEPT_PER_REST = 0.98


@dataclass(slots=True)
class _Rate:
    first_guess: float
    hits: float = 0
    trials: float = 0

    @property
    def value(self) -> float:
        return (self.hits + _FIRST_TRIALS * self.first_guess) / (self.trials + _FIRST_TRIALS)

    def note(self, *, is_hit: bool) -> None:
        self.fade(_KEPT_PER_TRIAL)
        self.hits += is_hit
        self.trials += 1

    def fade(self, kept: float) -> None:
        self.hits *= kept
        self.trials *= kept


class Acceptance:
    """Keeps a sequence's latest guesses, and judges them by the tokens that follow.

    A match is judged even if no step verified it, so learning about lookup costs nothing.
    """

    def __init__(self) -> None:
        self._by_match = [_Rate(rate) for rate in _FIRST_MATCH_RATES]
        self._of_drafter = _Rate(_FIRST_DRAFTER_RATE)
        self._position = 0
        self.match = Match(0, array("i"))
        self.drafted = array("i")

    def move_on(self, tokens: array[int]) -> None:
        """Judge the guesses by the sequence's tokens, and drop them."""
        followed = tokens[self._position :] if self._position else array("i")
        _judge(self.match.draft, followed, self._match_rates())
        _judge(self.drafted, followed, repeat(self._of_drafter))
        if not self.drafted:
            self._of_drafter.fade(_KEPT_PER_REST)
        self._position = len(tokens)
        self.match = Match(0, array("i"))
        self.drafted = array("i")

    def match_chances(self) -> list[float]:
        """Return the chance that the match is right up to each of its tokens."""
        return _running_products(self._match_rates())

    def drafter_chances(self, count: int) -> list[float]:
        """Return the chance that the drafter would be right up to each of so many tokens."""
        return _running_products(repeat(self._of_drafter, count))

    def _match_rates(self) -> list[_Rate]:
        # Each token that is right makes the match longer.
        lengths = range(self.match.length, self.match.length + len(self.match.draft))
        return [self._by_match[bisect_right(_MATCH_LENGTHS, length)] for length in lengths]


def _judge(guess: array[int], followed: array[int], rates: Iterable[_Rate]) -> None:
    for guessed, token, rate in zip(guess, followed, rates, strict=False):
        rate.note(is_hit=guessed == token)
        if guessed != token:
            return


def _running_products(rates: Iterable[_Rate]) -> list[float]:
    return list(accumulate((rate.value for rate in rates), mul))
