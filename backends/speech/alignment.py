"""Finds when each word is spoken, from the cross-attention of the heads that follow the sound.

Sums are of integers or are running totals, whose order no library can choose.
"""

from __future__ import annotations

import codecs
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from backends.contract.speech import Word
from backends.models import portable
from backends.speech.loudness import PAUSE_TICKS
from backends.speech.readings import Phrase
from backends.speech.vocabulary import Vocabulary
from backends.speech.windows import Window

# These are written without spaces, so any whole characters count as a word.
_UNSPACED_LANGUAGES = ("zh", "ja", "th", "lo", "my", "yue")
_MEDIAN_TICKS = 7
# Values are rounded to this many steps. A head's sum of products then fits a float64 exactly.
_STEPS = 1 << 16
_LOWEST_SCORE = -60.0


def token_starts(
    queries: Sequence[NDArray[np.float32]], keys: Sequence[NDArray[np.float32]], first: int
) -> list[int]:
    """Return the tick at which the token after each position starts, from the position `first`.

    Each head has its `queries` as [position, dimension] and its `keys` as [tick, dimension].
    """
    focus = sum(map(_focus, queries, keys))
    # The last position is that of the end token.
    return _cheapest_path(-np.asarray(focus)[first:-1])


def _focus(queries: NDArray[np.float32], keys: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return [position, tick]: how much more a position attends to a tick than the others do."""
    whole_queries, query_step = _in_steps(queries)
    whole_keys, key_step = _in_steps(keys)
    scores = whole_queries @ whole_keys.T * (query_step * key_step)
    scores -= scores.max(axis=1, keepdims=True)
    weights = portable.exps(np.maximum(scores, _LOWEST_SCORE))
    weights /= weights.cumsum(axis=1)[:, -1:]

    centred = weights - weights.cumsum(axis=0)[-1] / len(weights)
    deviation = np.sqrt((centred * centred).cumsum(axis=0)[-1] / len(weights))
    standard = np.rint(centred / np.where(deviation, deviation, 1) * _STEPS).astype(np.int32)

    reach = _MEDIAN_TICKS // 2
    padded = np.pad(standard, ((0, 0), (reach, reach)), mode="reflect")
    neighbours = sliding_window_view(padded, _MEDIAN_TICKS, axis=1)
    return np.sort(neighbours)[..., reach].astype(np.int64)


def _in_steps(values: NDArray[np.float32]) -> tuple[NDArray[np.float64], float]:
    step = (float(np.abs(values).max()) or 1.0) / _STEPS
    return np.rint(values.astype(np.float64) / step), step


def _cheapest_path(costs: NDArray[np.int64]) -> list[int]:
    """Return the column at which each row is entered, by dynamic time warping.

    The path runs from the first cell to the last: to the right, down, or both.
    """
    # For each row and column: the cost of entering there, less that of the row's earlier cells.
    entries = []
    totals = costs[0].cumsum()
    for row in costs[1:]:
        arrivals = np.minimum(totals, np.concatenate([totals[:1], totals[:-1]]))
        running = row.cumsum()
        entry = arrivals - (running - row)
        entries.append((entry, totals))
        totals = running + np.minimum.accumulate(entry)

    starts = []
    column = costs.shape[1] - 1
    for entry, totals_above in reversed(entries):
        column = int(entry[: column + 1].argmin())
        starts.append(column)
        if column and totals_above[column - 1] < totals_above[column]:
            column -= 1
    return [0, *reversed(starts)]


@dataclass
class _Spelling:
    """A word's text, and which of the window's text tokens are its spoken ones."""

    text: str = ""
    spoken: list[int] = field(default_factory=list)


def timed_words(
    vocabulary: Vocabulary,
    language: str,
    window: Window,
    phrases: Sequence[Phrase],
    starts: Sequence[int],
) -> list[Word]:
    """Return the phrases' words. `starts` has a tick for each text token, and one for the end."""
    loud = window.loudness.loud_ticks()
    words = []
    first_token = 0
    for phrase in phrases:
        ids = [token for token in phrase.ids if token < vocabulary.end]
        for spelling in _spellings(vocabulary, ids, is_spaced=language not in _UNSPACED_LANGUAGES):
            start = starts[first_token + spelling.spoken[0]]
            end = starts[first_token + spelling.spoken[-1] + 1]
            start, end = _without_pauses(start, end, loud)
            text = spelling.text.strip()
            words.append(Word(text, window.seconds_at(start), window.seconds_at(end)))
        first_token += len(ids)
    return words


def _without_pauses(start: int, end: int, loud: NDArray[np.intp]) -> tuple[int, int]:
    """Narrow a word's ticks to its longest sound, since the path gives each pause to some word."""
    within = loud[(start <= loud) & (loud < end)]
    if not len(within):
        return start, end
    sounds = np.split(within, np.flatnonzero(np.diff(within) > PAUSE_TICKS) + 1)
    longest = max(sounds, key=len)
    sound_end = int(longest[-1]) + 1
    return int(longest[0]), sound_end if end - sound_end > PAUSE_TICKS else end


def _spellings(vocabulary: Vocabulary, ids: Sequence[int], *, is_spaced: bool) -> list[_Spelling]:
    """Group tokens into words. Punctuation stays with its word, and takes none of its time."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    words = [_Spelling()]
    indexes = []
    for index, token in enumerate(ids):
        indexes.append(index)
        piece = decoder.decode(vocabulary.tokenizer.token_bytes(token))
        if not piece:
            continue
        is_spoken = not all(unicodedata.category(each)[0] in "PZ" for each in piece)
        begins_word = piece[0].isspace() or (is_spoken and not is_spaced)
        if begins_word and words[-1].spoken:
            words.append(_Spelling())
        words[-1].text += piece
        if is_spoken:
            words[-1].spoken += indexes
        indexes = []
    return [word for word in words if word.spoken]
