"""Quantises float matrices as they are loaded."""

from __future__ import annotations

import enum
import logging

from backends.weights.formats import FLOAT_FORMATS, KERNEL_FORMATS
from backends.weights.tensors import StoredTensor

log = logging.getLogger("tidemill.model")


class Precision(enum.Enum):
    """The least precision that a matrix must keep."""

    ANY = enum.auto()
    EIGHT_BITS = enum.auto()
    AS_STORED = enum.auto()


class Quantiser:
    """Converts matrices to the `target` format, or to none."""

    def __init__(self, target: str | None) -> None:
        self._target = target and target.upper()
        self._left_alone: list[str] = []

    def convert(self, name: str, matrix: StoredTensor, least: Precision) -> StoredTensor:
        if not self._target or least is Precision.AS_STORED or matrix.format not in FLOAT_FORMATS:
            return matrix
        target = "Q8_0" if least is Precision.EIGHT_BITS else self._target
        if matrix.shape[1] % KERNEL_FORMATS[target].block_values:
            self._left_alone.append(name)
            return matrix
        return matrix.convert(target)

    def report(self) -> None:
        """Warn of the matrices that could not be quantised."""
        names = self._left_alone
        if self._target and names:
            message = "%d matrices, such as %s, are not quantised: their width is no multiple of %d"
            log.warning(message, len(names), names[0], KERNEL_FORMATS[self._target].block_values)
