"""Rotary positions: their frequencies, read from a config, and their table of angles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models.portable import cos_and_sin
from backends.models.rope_types import ROPE_TYPES, RopeSettings
from backends.weights.tensors import StoredTensor

_ROWS_AT_ONCE = 256
# Gemma 4 leaves some pairs alone by giving them a frequency of zero, or in GGUF nearly that.
_STILL = 1e-20


@dataclass(frozen=True)
class Rope:
    # The angle that each pair of dimensions turns by for one position.
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    # Dimensions that do not turn, between the first ones of the pairs and the second ones.
    gap: int = 0
    # LongRoPE has other frequencies for a context of at most `short_length`.
    short: tuple[float, ...] = ()
    short_length: int = 0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def reach(self) -> int:
        return self.width + self.gap

    def table(self, length: int) -> NDArray[np.float32]:
        """[position, cosines then sines]."""
        if length <= self.short_length:
            return Rope(self.short, self.amplitude).table(length)
        table = np.empty((length, self.width), np.float32)
        for start in range(0, length, _ROWS_AT_ONCE):
            positions = np.arange(start, min(start + _ROWS_AT_ONCE, length))
            table[start : start + _ROWS_AT_ONCE] = self.rows(positions[:, None])
        return table

    def rows(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """Each row has one position, or one for each frequency."""
        frequencies = np.array(self.frequencies, np.float32)
        # The product is rounded to float32, as it was when the model was trained.
        angles = (positions.astype(np.float32) * frequencies).astype(np.float64)
        return np.ascontiguousarray(np.hstack(cos_and_sin(angles)) * self.amplitude, np.float32)


def read_rope(
    config: Any,
    head_dim: int,
    divisors: StoredTensor | None = None,
    *,
    layer_type: str | None = None,
    may_be_partial: bool = False,
) -> Rope:
    """A GGUF file may store `divisors` of the frequencies in place of the settings behind them."""
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = settings["rope_type"], settings.get("partial_rotary_factor", 1)
    if kind not in ROPE_TYPES or not (share == 1 or may_be_partial or kind == "proportional"):
        raise UnsupportedModelError(f"the rope settings {settings} are not supported")
    short_length = settings["original_max_position_embeddings"] if kind == "longrope" else 0
    rope = RopeSettings(settings, head_dim, config.max_position_embeddings)
    frequencies, amplitude = _frequencies(rope)
    short = _frequencies(replace(rope, is_short=True))[0] if short_length else ()
    if divisors is not None:
        if divisors.shape != (expected := (len(frequencies),)):
            raise StartupError(f"the rope divisors have the shape {divisors.shape}, not {expected}")
        frequencies = tuple((np.array(frequencies) / divisors.floats()).tolist())
    # A GGUF file may have a further factor.
    amplitude *= getattr(config, "rope_amplitude", 1.0)
    turning = len(frequencies)
    while amplitude == 1 and not short and turning > 1 and frequencies[turning - 1] < _STILL:
        turning -= 1
    return Rope(frequencies[:turning], amplitude, len(frequencies) - turning, short, short_length)


def axial_rope(vision_config: Any, head_dim: int) -> Rope:
    """Return a vision tower's rope, with the same frequencies for rows and then for columns."""
    settings = vision_config.rope_parameters
    if settings["rope_type"] != "axial" or head_dim % 4:
        raise UnsupportedModelError(f"the vision tower's rope {settings} is not supported")
    one_axis = RopeSettings(settings, head_dim // 2, model_context=0)
    frequencies, _ = ROPE_TYPES["default"](one_axis)
    return Rope(2 * tuple(frequencies.tolist()))


def _frequencies(settings: RopeSettings) -> tuple[tuple[float, ...], float]:
    frequencies, amplitude = ROPE_TYPES[settings.given["rope_type"]](settings)
    return tuple(frequencies.tolist()), amplitude


def context_length(config: Any) -> int:
    rope, length = config.rope_parameters, int(config.max_position_embeddings)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards advise adding YaRN for long contexts, and leave the other setting alone.
        return max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return length
