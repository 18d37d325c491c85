"""The inverse frequencies and the amplitude of each type of rope.

Every step is rounded to float32, as it was when the model was trained.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.models import portable

Floats: TypeAlias = NDArray[np.floating]


@dataclass(frozen=True)
class RopeSettings:
    """What the inverse frequencies of any type of rope are computed from."""

    # A config's `rope_parameters`.
    parameters: Mapping[str, Any]
    head_dim: int
    model_context: int
    # Whether LongRoPE's factors for a short context are wanted.
    is_short: bool = False

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.parameters.get("partial_rotary_factor", 1))

    @property
    def trained_context(self) -> int:
        return int(self.parameters["original_max_position_embeddings"])

    @property
    def factor(self) -> float:
        """How many times longer the context is than the one that the model was trained on."""
        return float(self.parameters.get("factor") or self.model_context / self.trained_context)

    def theta_powers(self, dim: int) -> Floats:
        """Return theta ** (2 i / dim) for each pair i: one over its plain inverse frequency."""
        exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
        theta = float(np.float32(self.parameters["rope_theta"]))
        return portable.elementwise(partial(portable.power, theta), exponents)

    def plain_inverse_frequencies(self) -> Floats:
        return np.reciprocal(self.theta_powers(self.rotary_dim))


def _default(rope: RopeSettings) -> tuple[Floats, float]:
    return rope.plain_inverse_frequencies(), 1.0


def _linear(rope: RopeSettings) -> tuple[Floats, float]:
    return rope.plain_inverse_frequencies() / rope.factor, 1.0


def _proportional(rope: RopeSettings) -> tuple[Floats, float]:
    inverse_frequencies = 1 / rope.theta_powers(rope.head_dim)
    inverse_frequencies[rope.rotary_dim // 2 :] = 0
    return inverse_frequencies / rope.parameters.get("factor", 1), 1.0


def _llama3(rope: RopeSettings) -> tuple[Floats, float]:
    """Keep the fast pairs, slow the slow ones by the factor, and blend those between."""
    plain = rope.plain_inverse_frequencies()
    low = rope.parameters["low_freq_factor"]
    high = rope.parameters["high_freq_factor"]
    # torch divides a number by a tensor in this way.
    wavelengths = 1 / plain * (2 * math.pi)
    turns = 1 / wavelengths * rope.trained_context
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= high
    return np.asarray((1 - kept) * plain / rope.factor + kept * plain, np.float32), 1.0


def _yarn(rope: RopeSettings) -> tuple[Floats, float]:
    parameters = rope.parameters

    def pair_that_makes(turns: float) -> float:
        """Return the pair that turns so often over the trained context."""
        theta_power = rope.trained_context / (turns * 2 * math.pi)
        log_theta = portable.log(parameters["rope_theta"])
        return rope.rotary_dim * portable.log(theta_power) / (2 * log_theta)

    first = pair_that_makes(parameters.get("beta_fast") or 32)
    last = pair_that_makes(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, rope.rotary_dim - 1)
    pairs = np.arange(rope.rotary_dim // 2, dtype=np.float32)
    kept = 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    powers = rope.theta_powers(rope.rotary_dim)
    interpolated = 1 / (rope.factor * powers)
    extrapolated = 1 / powers
    return interpolated * (1 - kept) + extrapolated * kept, _yarn_amplitude(rope)


def yarn_mscale(factor: float, rate: float) -> float:
    return 0.1 * rate * portable.log(max(factor, 1)) + 1


def _yarn_amplitude(rope: RopeSettings) -> float:
    mscale = partial(yarn_mscale, rope.factor)
    amplitude = rope.parameters.get("attention_factor")
    if amplitude is not None:
        return float(amplitude)
    numerator = rope.parameters.get("mscale")
    denominator = rope.parameters.get("mscale_all_dim")
    if numerator and denominator:
        return mscale(numerator) / mscale(denominator)
    return mscale(1)


def _longrope(rope: RopeSettings) -> tuple[Floats, float]:
    key = "short_factor" if rope.is_short else "long_factor"
    factors = np.array(rope.parameters[key], np.float32)
    amplitude = rope.parameters.get("attention_factor")
    if amplitude is None:
        growth = portable.log(max(rope.factor, 1)) / portable.log(rope.trained_context)
        amplitude = math.sqrt(1 + growth)
    return 1 / (factors * rope.theta_powers(rope.rotary_dim)), float(amplitude)


ROPE_TYPES: dict[str, Callable[[RopeSettings], tuple[Floats, float]]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
