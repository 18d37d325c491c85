"""Tells sound from silence. All of it is integer arithmetic, so every machine agrees."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from backends.contract.speech import SAMPLE_RATE
from backends.speech.samples import Samples
from scheduler.arithmetic import round_up

# A tick is the time from one of the encoder's rows, or one timestamp, to the next.
TICKS_PER_SECOND = 50
TICK_SAMPLES = SAMPLE_RATE // TICKS_PER_SECOND
# Longer than the closure of a consonant, and no longer than a breath.
PAUSE_TICKS = 15
# The difference of two samples this far apart favours 1 kHz, and has little hum or rumble.
_LAG = 8
# The energy of a tick whose samples move by one step, as dither does.
_FAINTEST = 4 * TICK_SAMPLES
_SYLLABLE_TICKS = 5
_WORD_TICKS = 10


def energies(samples: Samples) -> NDArray[np.int64]:
    """Return the energy of each tick, the last of which may be incomplete."""
    wide = samples.astype(np.int64)
    changes = np.zeros(round_up(len(wide), TICK_SAMPLES), np.int64)
    changes[_LAG : len(wide)] = wide[_LAG:] - wide[:-_LAG]
    return np.asarray((changes * changes).reshape(-1, TICK_SAMPLES).sum(axis=1))


def smoothed(energy: NDArray[np.int64], ticks: int) -> NDArray[np.int64]:
    """Return the mean energy of the odd number of `ticks` around each one."""
    padded = np.pad(energy, ticks // 2, mode="edge")
    return np.asarray(np.convolve(padded, np.ones(ticks, np.int64), "valid") // ticks)


class Loudness:
    """How the loudness of some samples changes from tick to tick."""

    def __init__(self, samples: Samples) -> None:
        self._energy = smoothed(energies(samples), _SYLLABLE_TICKS)
        self._peak = int(self._energy.max())
        self._floor = int(self._energy.min())

    @property
    def is_steady(self) -> bool:
        """Whether it hardly changes, as hiss and hum do not. A fade at an end does not count."""
        ranked = np.sort(self._energy)
        return self._peak <= 3 * int(ranked[len(ranked) // 10])

    def audible_ticks(self) -> NDArray[np.intp]:
        """List all ticks but those that surely have no speech, however soft."""
        silence = min(2 * self._floor, self._peak // 100)
        return np.flatnonzero(self._energy > max(silence, _FAINTEST))

    def loud_ticks(self) -> NDArray[np.intp]:
        """List the ticks that stand out of the background, as the vowels of speech do."""
        background = max(4 * self._floor, self._peak // 300)
        return np.flatnonzero(self._energy > max(background, _FAINTEST))

    def loud_ticks_from(self, tick: int) -> int:
        return int((self.loud_ticks() >= tick).sum())

    def has_word_from(self, tick: int) -> bool:
        """Tell whether enough is loud from a tick on to make a short word."""
        return self.loud_ticks_from(tick) >= _WORD_TICKS
