"""Learns from the steps' durations what drafts cost on this machine, with this model.

Durations drift with the depth of the sequences and with the machine's other work. So only
neighbouring steps of the same sequences are compared, and only their ratio is used.
"""

from __future__ import annotations

import math
from operator import mul
from typing import NamedTuple

# A step's duration grows as rows ** exponent. There is an exponent for each doubling of the rows:
# 0 where the step only waits for memory, and 1 where it only computes. These are the first guesses.
_FIRST_EXPONENTS = (0.1, 0.2, 0.4, 0.7, 0.9, 1.0)
MOST_ROWS = 2 ** len(_FIRST_EXPONENTS)
_FIRST_PASS_SHARE = 0.1

# Of a first guess, and of the logarithm of a ratio of two durations.
_FIRST_VARIANCE = 0.3**2
_NOISE_VARIANCE = 0.25**2
# A step that was held up by something else counts as no further off than this.
_LARGEST_ERROR = 0.5
_PASS_WEIGHT = 0.25
# An exponent that is less certain than this is worth a step of another size than the best.
_KNOWN_VARIANCE = 0.12**2
# Each step moves all estimates this part of the way back to the first guesses, so that they are
# measured again in time.
_FORGETTING = 0.0005


class _Step(NamedTuple):
    sequences: int
    rows: int
    seconds: float


def _doublings(rows: int) -> list[float]:
    """Split the logarithm of a number of rows among the exponents."""
    octaves = math.log2(rows)
    return [math.log(2) * min(max(octaves - index, 0), 1) for index in range(len(_FIRST_EXPONENTS))]


_DOUBLINGS = {rows: _doublings(rows) for rows in range(1, MOST_ROWS + 1)}


def _spans(rows: int, other: int) -> list[float]:
    """Return how far a change in the number of rows goes within each exponent's range."""
    ends = zip(_DOUBLINGS[rows], _DOUBLINGS[other], strict=True)
    return [end - start for start, end in ends]


class StepCosts:
    def __init__(self) -> None:
        self._exponents = list(_FIRST_EXPONENTS)
        self._variances = [_FIRST_VARIANCE] * len(_FIRST_EXPONENTS)
        # A pass of the drafter, as a share of a step that verifies nothing.
        self.pass_share = _FIRST_PASS_SHARE
        self._last: _Step | None = None

    def of_rows(self, rows: int) -> float:
        """Return the duration of a step, in steps of one row."""
        return math.exp(sum(map(mul, self._exponents, _DOUBLINGS[rows])))

    def rows_to_try(self, best: int, least: int, most: int) -> int:
        """Return the `best` number of rows, or half or twice that while their cost is uncertain."""
        if self._last is None:
            return best
        for other in (max(best // 2, least), min(best * 2, most)):
            spans = [abs(span) for span in _spans(best, other)]
            variance = sum(map(mul, self._variances, spans))
            if other != self._last.rows and variance > _KNOWN_VARIANCE * sum(spans):
                return other
        return best

    def note_decodes(self, sequences: int, rows: int, seconds: float) -> None:
        """Learn from a step that had no prompt. Its other rows were drafts."""
        earlier = self._last
        step = _Step(sequences, rows, seconds)
        self._last = step if rows <= MOST_ROWS and seconds > 0 else None
        self._forget()
        if earlier and self._last and earlier.sequences == sequences and earlier.rows != rows:
            self._compare(earlier, step)

    def note_prompt(self) -> None:
        """Note a step that had a prompt, after which other sequences may be running."""
        self._last = None

    def note_pass(self, seconds: float) -> None:
        last = self._last
        if last is None:
            return
        without_drafts = last.seconds * self.of_rows(last.sequences) / self.of_rows(last.rows)
        share = min(seconds / without_drafts, 1)
        self.pass_share += _PASS_WEIGHT * (share - self.pass_share)

    def _compare(self, earlier: _Step, later: _Step) -> None:
        """Correct the exponents between two row counts, each by how uncertain it is.

        This is a Kalman filter that keeps no covariances.
        """
        expected = self.of_rows(later.rows) / self.of_rows(earlier.rows)
        error = math.log(later.seconds / earlier.seconds / expected)
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        spans = _spans(earlier.rows, later.rows)
        uncertainties = zip(self._variances, spans, strict=True)
        total = _NOISE_VARIANCE + sum(variance * span**2 for variance, span in uncertainties)
        for index, span in enumerate(spans):
            gain = self._variances[index] * span / total
            self._exponents[index] = max(0, self._exponents[index] + gain * error)
            self._variances[index] *= 1 - gain * span

    def _forget(self) -> None:
        for index, first in enumerate(_FIRST_EXPONENTS):
            self._exponents[index] += _FORGETTING * (first - self._exponents[index])
            self._variances[index] += _FORGETTING * (_FIRST_VARIANCE - self._variances[index])
        self.pass_share += _FORGETTING * (_FIRST_PASS_SHARE - self.pass_share)
