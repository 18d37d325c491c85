"""Rotary positions: their frequencies, read from a config, and their table of angles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.weights.tensors import StoredTensor

_TYPES = ("default", "linear", "llama3", "yarn")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rope:
    # The angle that each pair of dimensions, half a head apart, turns by for one position.
    frequencies: tuple[float, ...]
    amplitude: float = 1.0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def table(self, length: int) -> NDArray[np.float32]:
        """[position, cosines then sines]."""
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
        rows = np.hstack([np.cos(angles), np.sin(angles)])
        return np.ascontiguousarray(rows * self.amplitude, np.float32)


def read_rope(config: Any, head_dim: int, divisors: StoredTensor | None = None) -> Rope:
    """A GGUF file may store `divisors` of the frequencies in place of the settings behind them."""
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = config.rope_parameters
    if settings["rope_type"] not in _TYPES or settings.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedModelError(f"the rope settings {settings} are not supported")
    if settings["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, amplitude = 1.0 / settings["rope_theta"] ** exponents, 1.0
    else:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[settings["rope_type"]](config)
    if divisors is not None:
        if divisors.shape != (expected := (head_dim // 2,)):
            raise StartupError(f"the rope divisors have the shape {divisors.shape}, not {expected}")
        frequencies = frequencies.double() / torch.from_numpy(divisors.floats())
    return Rope(tuple(frequencies.tolist()), float(amplitude))


def context_length(config: Any) -> int:
    rope, length = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        # Model cards advise adding YaRN for long contexts, and leave the other setting alone.
        return max(length, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return length
