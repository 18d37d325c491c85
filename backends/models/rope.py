"""Rotary positions: their inverse frequencies, read from a config, and their angles."""

from __future__ import annotations

from collections.abc import Sequence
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
    """Turns dimension i of a head with dimension i + pairs + gap, by an angle for each position."""

    # The angle that each pair of dimensions turns by for one position.
    inverse_frequencies: tuple[float, ...]
    amplitude: float = 1.0
    # Dimensions that do not turn, between the first ones of the pairs and the second ones.
    gap: int = 0
    # LongRoPE has other inverse frequencies for a context of at most `short_length`.
    short: tuple[float, ...] = ()
    short_length: int = 0

    @property
    def width(self) -> int:
        """The number of dimensions that turn."""
        return 2 * len(self.inverse_frequencies)

    @property
    def reach(self) -> int:
        """The least size of a head."""
        return self.width + self.gap

    def for_context(self, length: int) -> Rope:
        """Return the rope as it turns in a context of this length."""
        return Rope(self.short, self.amplitude) if length <= self.short_length else self

    def table(self, length: int) -> NDArray[np.float32]:
        """Return [position, cosines then sines] for a context of this length."""
        rope = self.for_context(length)
        table = np.empty((length, self.width), np.float32)
        for start in range(0, length, _ROWS_AT_ONCE):
            positions = np.arange(start, min(start + _ROWS_AT_ONCE, length))
            table[start : start + _ROWS_AT_ONCE] = rope.rows(positions[:, None])
        return table

    def rows(self, positions: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return cosines then sines for rows that have one position, or one for each pair."""
        inverse_frequencies = np.array(self.inverse_frequencies, np.float32)
        # The product is rounded to float32, as it was when the model was trained.
        angles = (positions.astype(np.float32) * inverse_frequencies).astype(np.float64)
        return np.ascontiguousarray(np.hstack(cos_and_sin(angles)) * self.amplitude, np.float32)


def read_rope(
    config: Any,
    head_dim: int,
    divisors: StoredTensor | None = None,
    *,
    layer_type: str | None = None,
    may_be_partial: bool = False,
) -> Rope:
    """Return a config's rope. A GGUF file may store its scaling as a divisor for each pair."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    is_partial = parameters.get("partial_rotary_factor", 1) != 1
    if kind not in ROPE_TYPES or (is_partial and not may_be_partial and kind != "proportional"):
        raise UnsupportedModelError(f"the rope settings {parameters} are not supported")
    settings = RopeSettings(parameters, head_dim, config.max_position_embeddings)
    inverse_frequencies, amplitude = ROPE_TYPES[kind](settings)
    if divisors is not None:
        expected = inverse_frequencies.shape
        if divisors.shape != expected:
            raise StartupError(f"the rope divisors have the shape {divisors.shape}, not {expected}")
        inverse_frequencies = inverse_frequencies.astype(np.float64) / divisors.floats()
    # A GGUF file may have a further factor.
    amplitude *= getattr(config, "rope_amplitude", 1.0)
    rope = Rope(tuple(inverse_frequencies.tolist()), amplitude)

    short_length = parameters["original_max_position_embeddings"] if kind == "longrope" else 0
    if short_length:
        short, _ = ROPE_TYPES[kind](replace(settings, is_short=True))
        return replace(rope, short=tuple(short.tolist()), short_length=short_length)
    return _without_still_pairs(rope) if amplitude == 1 else rope


def _without_still_pairs(rope: Rope) -> Rope:
    """Turn the last pairs into a gap, if they never move."""
    pairs = len(rope.inverse_frequencies)
    turning = pairs
    while turning > 1 and rope.inverse_frequencies[turning - 1] < _STILL:
        turning -= 1
    return Rope(rope.inverse_frequencies[:turning], gap=pairs - turning)


def rope_sections(config: Any, usual: Sequence[int]) -> Sequence[int]:
    """Return how many of the rope's pairs turn with time, with height and with width."""
    return config.rope_parameters.get("mrope_section") or usual


def axial_rope(vision_config: Any, head_dim: int, *, in_turns: bool = False) -> Rope:
    """Return a vision tower's rope, with the frequencies of one axis and then of the other.

    They are the same for both, unless the axes take those of a whole head `in_turns`.
    """
    settings = vision_config.rope_parameters
    if settings["rope_type"] != "axial" or head_dim % 4:
        raise UnsupportedModelError(f"the vision tower's rope {settings} is not supported")
    if in_turns:
        both, _ = ROPE_TYPES["default"](RopeSettings(settings, head_dim, model_context=0))
        return Rope((*both[::2].tolist(), *both[1::2].tolist()))
    one_axis = RopeSettings(settings, head_dim // 2, model_context=0)
    inverse_frequencies, _ = ROPE_TYPES["default"](one_axis)
    return Rope(2 * tuple(inverse_frequencies.tolist()))


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def context_length(config: Any) -> int:
    """Return the longest context that a config allows."""
    rope = getattr(config, "rope_parameters", None) or {}
    length = int(config.max_position_embeddings)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards advise adding YaRN for long contexts, and leave the other setting alone.
        return max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return length
