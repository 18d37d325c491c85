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
_LOWEST_AVG_LOGPROB = -1.0
_HIGHEST_COMPRESSION_RATIO = 2.4
# Repeats are the speaker's own if a good reading is about as long.
_MOST_EXCESS = 1.1
# Where the model says that nothing follows, fewer than these are a timestamp that came early.
_LOUD_TICKS_MISSED = TICKS_PER_SECOND
# A rest starts at least this far into its window.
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
    def text(self) -> bytes:
        return self.vocabulary.text_of([token.id for token in self.tokens]).strip().encode()

    @cached_property
    def compression_ratio(self) -> float:
        return len(self.text) / len(zlib.compress(self.text))

    @property
    def is_loop(self) -> bool:
        return self.compression_ratio > _HIGHEST_COMPRESSION_RATIO

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < _LOWEST_AVG_LOGPROB

    @property
    def is_good(self) -> bool:
        return not (self.is_loop or self.is_unsure)

    def phrases(
        self, window: Window, *, may_leave_rest: bool = True
    ) -> tuple[list[Phrase], Window | None]:
        """Split the tokens into segments. Also return any rest of the window that they miss."""
        phrases, unfinished = self._split(window)
        reached = phrases[-1].end if phrases else 0
        if unfinished:
            stops_short = window.loudness.has_word_from(reached)
        else:
            stops_short = window.loudness.loud_ticks_from(reached) >= _LOUD_TICKS_MISSED
        if stops_short and may_leave_rest and reached >= _LEAST_PROGRESS_TICKS:
            kept = _up_to_a_pause(phrases, window)
            return kept, window.part(kept[-1].end, window.ticks)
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


def _up_to_a_pause(phrases: list[Phrase], window: Window) -> list[Phrase]:
    """Drop the phrases after the last that ends in a pause: elsewhere a cut may lose a word."""
    loud = window.loudness.loud_ticks()
    for count in range(len(phrases), 0, -1):
        end = phrases[count - 1].end
        if end >= _LEAST_PROGRESS_TICKS and end not in loud:
            return phrases[:count]
    return phrases


def is_noise(window: Window, no_speech_prob: float) -> bool:
    """Tell hiss, hum or a click before it is read: the model is often sure of words for those."""
    if window.loudness.is_steady:
        return no_speech_prob > _NO_SPEECH_THRESHOLD_IF_STEADY
    return no_speech_prob > NO_SPEECH_THRESHOLD and not window.loudness.has_word_from(0)


def best_of(readings: Sequence[Reading]) -> Reading:
    """Return the likeliest reading, but a loop only if all are loops."""
    good_length = max((len(reading.text) for reading in readings if reading.is_good), default=0)

    def merit(reading: Reading) -> tuple[bool, float]:
        is_borne_out = len(reading.text) <= _MOST_EXCESS * good_length
        return is_borne_out or not reading.is_loop, reading.avg_logprob

    return max(readings, key=merit)
