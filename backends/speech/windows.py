"""Cuts a recording into the windows that the encoder takes.

Whisper's own decoder starts a window where the last one's text ended, so it reads one at a time.
These are cut in pauses, from the samples alone, and can share steps.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from backends.contract.speech import SAMPLE_RATE
from backends.speech.loudness import (
    PAUSE_TICKS,
    TICK_SAMPLES,
    TICKS_PER_SECOND,
    Loudness,
    energies,
    smoothed,
)
from backends.speech.samples import Samples
from scheduler.arithmetic import ceil_div

# A pause counts as the deepest if it is within this part of the way from that to the median.
_PAUSE_TOLERANCE = 100
# Whisper invents words for a scrap of sound.
_SHORTEST_LAST_TICKS = 3 * TICKS_PER_SECOND
# Its first timestamp must lie within a second, so longer silence is cut down to the margin.
_MARGIN_TICKS = TICKS_PER_SECOND // 2


@dataclass(frozen=True)
class Window:
    """Some samples of a recording, from the tick `start` on."""

    start: int
    samples: Samples

    @property
    def ticks(self) -> int:
        return ceil_div(len(self.samples), TICK_SAMPLES)

    @property
    def end_seconds(self) -> float:
        return (self.start * TICK_SAMPLES + len(self.samples)) / SAMPLE_RATE

    @cached_property
    def loudness(self) -> Loudness:
        return Loudness(self.samples)

    def seconds_at(self, tick: int) -> float:
        """Return the time in the recording of one of this window's ticks."""
        return min((self.start + tick) / TICKS_PER_SECOND, self.end_seconds)

    def part(self, first: int, end: int) -> Window:
        return Window(self.start + first, self.samples[first * TICK_SAMPLES : end * TICK_SAMPLES])


def windows_of(samples: Samples, most_ticks: int) -> Iterator[Window]:
    """Yield windows that hold every sound of a recording once, and leave long silences out."""
    rest = Window(0, samples)
    while rest.ticks:
        audible = rest.part(0, most_ticks).loudness.audible_ticks()
        if not len(audible):
            rest = rest.part(most_ticks, rest.ticks)
        elif audible[0] > 2 * _MARGIN_TICKS:
            rest = rest.part(int(audible[0]) - _MARGIN_TICKS, rest.ticks)
        else:
            cut = rest.ticks if rest.ticks <= most_ticks else _last_pause(rest, most_ticks)
            yield _without_silent_end(rest.part(0, cut))
            rest = rest.part(cut, rest.ticks)


def _last_pause(rest: Window, most_ticks: int) -> int:
    """Return the middle of a pause in the second half of a full window: a deep and late one."""
    first = most_ticks // 2
    end = max(first + 1, min(most_ticks, rest.ticks - _SHORTEST_LAST_TICKS))
    around = rest.part(0, most_ticks + PAUSE_TICKS)
    energy = smoothed(energies(around.samples), PAUSE_TICKS)[first:end]
    deepest = int(energy.min())
    median = int(np.sort(energy)[len(energy) // 2])
    last = np.flatnonzero(energy <= deepest + (median - deepest) // _PAUSE_TOLERANCE)[-1]
    # That is where the pause ends, and its quietest tick lies a little earlier.
    near = max(0, int(last) - PAUSE_TICKS)
    return first + near + int(energy[near : last + 1].argmin())


def _without_silent_end(window: Window) -> Window:
    audible = window.loudness.audible_ticks()
    if not len(audible) or window.ticks - audible[-1] <= 2 * _MARGIN_TICKS:
        return window
    return window.part(0, int(audible[-1]) + _MARGIN_TICKS)
