"""The frequencies and the amplitude of each type of rope. Every step is rounded to float32, as it
was when the model was trained."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.models import portable

Floats: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True)
class RopeSettings:
    given: Mapping[str, Any]
    head_dim: int
    model_context: int
    is_short: bool = False

    @property
    def width(self) -> int:
        return int(self.head_dim * self.given.get("partial_rotary_factor", 1))

    @property
    def trained_context(self) -> int:
        return int(self.given["original_max_position_embeddings"])

    @property
    def stretch(self) -> float:
        return float(self.given.get("factor") or self.model_context / self.trained_context)

    def slowness(self, width: int) -> Floats:
        """The positions in which each pair of dimensions turns by one radian."""
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        base = float(np.float32(self.given["rope_theta"]))
        return portable.each(partial(portable.power, base), exponents)


def _default(s: RopeSettings) -> tuple[Floats, float]:
    return np.reciprocal(s.slowness(s.width)), 1.0


def _linear(s: RopeSettings) -> tuple[Floats, float]:
    return _default(s)[0] / s.stretch, 1.0


def _proportional(s: RopeSettings) -> tuple[Floats, float]:
    frequencies = 1 / s.slowness(s.head_dim)
    frequencies[s.width // 2 :] = 0
    return frequencies / s.given.get("factor", 1), 1.0


def _llama3(s: RopeSettings) -> tuple[Floats, float]:
    """Fast pairs stay, slow ones are stretched, and those between are blended."""
    plain, slow, fast = _default(s)[0], s.given["low_freq_factor"], s.given["high_freq_factor"]
    # torch divides a number by a tensor in this way.
    turns = 1 / (1 / plain * (2 * math.pi)) * s.trained_context
    kept = np.clip((turns - slow) / (fast - slow), 0, 1) if fast > slow else turns >= fast
    return np.asarray((1 - kept) * plain / s.stretch + kept * plain, np.float32), 1.0


def _yarn(s: RopeSettings) -> tuple[Floats, float]:
    def pair_that_makes(turns: float) -> float:
        slowness = s.trained_context / (turns * 2 * math.pi)
        return s.width * portable.log(slowness) / (2 * portable.log(s.given["rope_theta"]))

    first = pair_that_makes(s.given.get("beta_fast") or 32)
    last = pair_that_makes(s.given.get("beta_slow") or 1)
    if s.given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, s.width - 1)
    pairs, slowness = np.arange(s.width // 2, dtype=np.float32), s.slowness(s.width)
    kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    return 1 / (s.stretch * slowness) * (1 - kept) + 1 / slowness * kept, _yarn_amplitude(s)


def _yarn_amplitude(s: RopeSettings) -> float:
    def grown(rate: float) -> float:
        return 0.1 * rate * portable.log(max(s.stretch, 1)) + 1

    if (amplitude := s.given.get("attention_factor")) is not None:
        return float(amplitude)
    above, below = s.given.get("mscale"), s.given.get("mscale_all_dim")
    return grown(above) / grown(below) if above and below else grown(1)


def _longrope(s: RopeSettings) -> tuple[Floats, float]:
    factors = np.array(s.given["short_factor" if s.is_short else "long_factor"], np.float32)
    if (amplitude := s.given.get("attention_factor")) is None:
        amplitude = math.sqrt(1 + portable.log(max(s.stretch, 1)) / portable.log(s.trained_context))
    return 1 / (factors * s.slowness(s.width)), float(amplitude)


ROPE_TYPES: dict[str, Callable[[RopeSettings], tuple[Floats, float]]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
