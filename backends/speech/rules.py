"""Which tokens Whisper may write next. A segment is a timestamp, some text and a later timestamp.

One more rule needs the logits, and so is the sampler's: see `SequenceContext.first_timestamp`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.speech.loudness import TICKS_PER_SECOND, Loudness
from backends.speech.vocabulary import Vocabulary
from scheduler.arithmetic import round_up

_BITS_PER_WORD = 32


class TimestampRules:
    def __init__(self, vocabulary: Vocabulary, generation: Mapping[str, Any]) -> None:
        self._end = vocabulary.end
        self._first_timestamp = vocabulary.first_timestamp
        self._latest_start = generation.get("max_initial_timestamp_index") or TICKS_PER_SECOND
        self._ever_allowed = np.zeros(round_up(vocabulary.size, _BITS_PER_WORD), np.bool_)
        self._ever_allowed[: self._end + 1] = True
        self._ever_allowed[self._first_timestamp : vocabulary.size] = True
        suppressed = generation.get("suppress_tokens") or ()
        self._ever_allowed[[token for token in suppressed if 0 <= token < self._end]] = False

    def allowed_after(self, tokens: Sequence[int], loudness: Loudness) -> NDArray[np.int32]:
        """Return a bit for each token that may follow those that a window has so far."""
        first = self._first_timestamp
        allowed = self._ever_allowed.copy()
        if not tokens:
            allowed[:first] = False
            allowed[first + self._latest_start + 1 :] = False
        elif tokens[-1] < first:
            segment_start = next(token for token in reversed(tokens) if token >= first)
            allowed[first : segment_start + 1] = False
        elif len(tokens) == 1 or tokens[-2] >= first:
            # A segment has begun.
            allowed[first:] = False
            # Whisper leaves one that it takes for cut off to the next window. Ours end in pauses.
            if len(tokens) > 1 and loudness.has_word_from(tokens[-1] - first):
                allowed[self._end] = False
        else:
            # A segment has ended, and the next cannot start before that.
            allowed[: self._end] = False
            allowed[first : tokens[-1]] = False
        return np.packbits(allowed, bitorder="little").view(np.int32)
