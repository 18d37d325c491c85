"""Quantises float matrices as they are read, to a mix of formats such as Q4_K_M."""

from __future__ import annotations

import enum
import logging
import re

from backends.weights.formats import FLOAT_FORMATS, KERNEL_FORMATS
from backends.weights.tensors import StoredTensor

log = logging.getLogger("tidemill.model")

# For each mix: the format of most matrices, and that of those which need high precision.
MIXES = {
    "Q8_0": ("Q8_0", "Q8_0"),
    "Q6_K": ("Q6_K", "Q6_K"),
    "Q4_K_M": ("Q4_K", "Q6_K"),
    "Q4_0": ("Q4_0", "Q8_0"),
    "F16": ("F16", "F16"),
    "F32": ("F32", "F32"),
}
# For a matrix whose width is no multiple of 256.
_WITH_SMALL_BLOCKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}
_VALUES_OR_DOWN = re.compile(r"\blayers\.(\d+)\..*\b(v_proj|qkv_proj|down_proj|w2)\b")


class Precision(enum.Enum):
    """The least precision that a matrix must keep."""

    ANY = enum.auto()
    HIGH = enum.auto()
    AS_STORED = enum.auto()


class Quantiser:
    """Converts the matrices of a model with so many `layers` to a mix, or to none."""

    def __init__(self, mix: str | None, layers: int = 0) -> None:
        self._mix = mix and mix.upper()
        self._layers = layers
        self._left_alone: list[str] = []
        # The format that each matrix has got, by its name. None if it stays as it is stored.
        self.formats: dict[str, str | None] = {}

    def convert(self, name: str, matrix: StoredTensor, least: Precision) -> StoredTensor:
        target = self._format_for(name, matrix, least)
        self.formats[name] = target
        return matrix.convert(target) if target and target != matrix.format else matrix

    def report(self) -> None:
        """Warn of the matrices that could not be quantised."""
        if names := self._left_alone:
            message = "%d matrices, such as %s, are not quantised: their width is no multiple of 32"
            log.warning(message, len(names), names[0])

    def _format_for(self, name: str, matrix: StoredTensor, least: Precision) -> str | None:
        is_floats = matrix.format in (*FLOAT_FORMATS, "FP8")
        if not self._mix or least is Precision.AS_STORED or not is_floats:
            return None
        usual, high = MIXES[self._mix]
        wanted = high if least is Precision.HIGH or self._is_sensitive(name) else usual
        for target in (wanted, _WITH_SMALL_BLOCKS.get(wanted, wanted)):
            if matrix.shape[1] % KERNEL_FORMATS[target].block_values == 0:
                return target
        self._left_alone.append(name)
        return None

    def _is_sensitive(self, name: str) -> bool:
        """Tell whether Q4_K_M gives a matrix more bits, by llama.cpp's rule.

        Those are the values and the down projection: in the first and last eighth of the layers,
        and in every third between.
        """
        found = _VALUES_OR_DOWN.search(name)
        if self._mix != "Q4_K_M" or found is None:
            return False
        layer = int(found[1])
        eighth = self._layers // 8
        return layer < eighth or layer >= 7 * self._layers // 8 or (layer - eighth) % 3 == 2
