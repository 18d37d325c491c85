"""Judges what the model has written for a window, by Whisper's own thresholds."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from backends.speech.loudness import TICKS_PER_SECOND
from backends.speech.vocabulary import Vocabulary
from backends.speech.windows import Window
from scheduler.step import Token

# A window is read at each of these in turn, until a reading is good.
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
NO_SPEECH_THRESHOLD = 0.6
# For a window whose loudness does not change. The model rates speech far lower.
_NO_SPEECH_THRESHOLD_IF_STEADY = 0.1
_LOUD_TICKS_OF_A_WORD = TICKS_PER_SECOND // 5
_LOWEST_AVG_LOGPROB = -1.0
_HIGHEST_COMPRESSION_RATIO = 2.4
# The loud ticks after the last segment that are worth a window of their own. Where the model
# says that nothing follows there must be more, since a timestamp may come a little early.
_LOUD_TICKS_IF_CUT_SHORT = TICKS_PER_SECOND // 5
_LOUD_TICKS_IF_COMPLETE = TICKS_PER_SECOND
# Each further window starts at least this much later, which bounds their number.
_LEAST_PROGRESS_TICKS = TICKS_PER_SECOND


@dataclass(frozen=True)
class Phrase:
    """The tokens of one segment, with its timestamps, and the window's ticks that it spans."""

    tokens: Sequence[Token]
    start: int
    end: int

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


@dataclass(frozen=True)
class Reading:
    """The tokens that one pass has written for a window."""

    vocabulary: Vocabulary
    tokens: Sequence[Token]
    temperature: float

    @cached_property
    def avg_logprob(self) -> float:
        return math.fsum(token.logprob or 0.0 for token in self.tokens) / len(self.tokens)

    @cached_property
    def compression_ratio(self) -> float:
        text = self.vocabulary.text_of([token.id for token in self.tokens]).strip().encode()
        return len(text) / len(zlib.compress(text))

    @property
    def is_loop(self) -> bool:
        return self.compression_ratio > _HIGHEST_COMPRESSION_RATIO

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < _LOWEST_AVG_LOGPROB

    def phrases(self, window: Window) -> tuple[list[Phrase], Window | None]:
        """Split the tokens into segments. Also return any rest of the window that they miss."""
        phrases, unfinished = self._split(window)
        reached = phrases[-1].end if phrases else 0
        loud_ticks_left = (window.loudness.loud_ticks() >= reached).sum()
        needed = _LOUD_TICKS_IF_CUT_SHORT if unfinished else _LOUD_TICKS_IF_COMPLETE
        if reached >= _LEAST_PROGRESS_TICKS and loud_ticks_left >= needed:
            return phrases, window.part(reached, window.ticks)
        if unfinished:
            phrases.append(Phrase(unfinished, self._tick(unfinished[0], window), window.ticks))
        return phrases, None

    def _split(self, window: Window) -> tuple[list[Phrase], list[Token]]:
        """Return the segments that have both timestamps, and the tokens after those."""
        phrases = []
        current: list[Token] = []
        for token in self.tokens:
            if token.id == self.vocabulary.end:
                break
            current.append(token)
            if token.id >= self.vocabulary.first_timestamp and len(current) > 1:
                start = self._tick(current[0], window)
                phrases.append(Phrase(current, start, self._tick(token, window)))
                current = []
        return phrases, current

    def _tick(self, timestamp: Token, window: Window) -> int:
        return min(timestamp.id - self.vocabulary.first_timestamp, window.ticks)


def is_noise(window: Window, no_speech_prob: float) -> bool:
    """Tell hiss, hum or a click before it is read: the model is often sure of words for those."""
    if window.loudness.is_steady:
        return no_speech_prob > _NO_SPEECH_THRESHOLD_IF_STEADY
    is_brief = len(window.loudness.loud_ticks()) < _LOUD_TICKS_OF_A_WORD
    return is_brief and no_speech_prob > NO_SPEECH_THRESHOLD


def best_of(readings: Sequence[Reading]) -> Reading:
    """Return the likeliest reading, but a loop only if all are loops."""
    return max(readings, key=lambda reading: (not reading.is_loop, reading.avg_logprob))
