"""Weights as a file stores them: known by format and shape, and read only on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.weights.formats import KERNEL_FORMATS
from backends.weights.k_quants import quantise_k
from backends.weights.open_files import OpenFile

Bytes: TypeAlias = NDArray[np.uint8]

FP8_FORMATS = ("F8_E4M3", "F8_E5M2", "F8_E8M0")
_VALUES_AT_ONCE = 1 << 21
_BYTES_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class FileRows:
    """Where a tensor's rows lie in a file. Calling it reads them."""

    file: OpenFile
    offset: int
    count: int
    row_bytes: int
    # The bytes of each row that are wanted, if not all.
    kept: range | None = None

    @staticmethod
    def of(file: OpenFile, offset: int, size: int, shape: tuple[int, ...]) -> FileRows:
        count = math.prod(shape[:-1])
        return FileRows(file, offset, count, size // count if count else 0)

    def __call__(self) -> Bytes:
        if self.kept is None:
            values = self.file.read(self.offset, self.count * self.row_bytes)
            return values.reshape(self.count, self.row_bytes)
        result = np.empty((self.count, len(self.kept)), np.uint8)
        whole = replace(self, kept=None)
        step = max(1, _BYTES_AT_ONCE // self.row_bytes)
        for start in range(0, self.count, step):
            rows = slice(start, start + step)
            result[rows] = whole.part(rows)()[:, self.kept.start : self.kept.stop]
        return result

    def narrowed(self, chosen: slice) -> FileRows:
        """Return the same rows, of which only these bytes are read."""
        return replace(self, kept=(self.kept or range(self.row_bytes))[chosen])

    def part(self, chosen: slice) -> FileRows:
        """Return a run of the rows. The slice must have no step."""
        rows = range(self.count)[chosen]
        return replace(self, offset=self.offset + rows.start * self.row_bytes, count=len(rows))


@dataclass(frozen=True)
class ComputedRows:
    """Rows that a function makes, a run at a time. Calling it makes them."""

    compute: Callable[[slice], Bytes]
    rows: range

    def __call__(self) -> Bytes:
        return self.compute(slice(self.rows.start, self.rows.stop))

    def part(self, chosen: slice) -> ComputedRows:
        return replace(self, rows=self.rows[chosen])


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet. Slicing or converting it reads nothing either."""

    format: str
    shape: tuple[int, ...]
    # Returns [rows, bytes of a row]. A vector is one row.
    read: Callable[[], Bytes]

    @property
    def nbytes(self) -> int:
        values = KERNEL_FORMATS[self.format].block_values
        size = KERNEL_FORMATS[self.format].block_bytes
        return math.prod(self.shape) // values * size

    def row_reader(self) -> Callable[[slice], Bytes]:
        """Return a function that gives runs of rows. A file's tensor is never held whole."""
        read = self.read
        if isinstance(read, FileRows | ComputedRows):
            return lambda chosen: read.part(chosen)()
        all_rows = read()
        return lambda chosen: all_rows[chosen]

    def floats(self) -> NDArray[np.float32]:
        return decode(self.read(), self.format).reshape(self.shape)

    def look_up(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return a few rows of a matrix as floats. Of a file, nothing else is read."""
        stored = self.read
        if not isinstance(stored, FileRows):
            return decode(stored()[rows], self.format)
        offsets = stored.offset + rows * stored.row_bytes
        return decode(stored.file.read_pieces(offsets.tolist(), stored.row_bytes), self.format)

    def rows(self, chosen: slice | NDArray[np.intp]) -> StoredTensor:
        """Return these rows of a matrix, or these values of a vector."""
        if len(self.shape) == 1:
            return from_floats(self.floats()[chosen])
        count = len(range(self.shape[0])[chosen] if isinstance(chosen, slice) else chosen)
        return StoredTensor(self.format, (count, self.shape[1]), self._reading(chosen))

    def columns(self, chosen: range) -> StoredTensor:
        """They must be whole blocks."""
        values = KERNEL_FORMATS[self.format].block_values
        size = KERNEL_FORMATS[self.format].block_bytes
        part = slice(chosen.start // values * size, chosen.stop // values * size)
        shape = self.shape[0], len(chosen)
        if isinstance(self.read, FileRows):
            return StoredTensor(self.format, shape, self.read.narrowed(part))
        return StoredTensor(self.format, shape, lambda: self.read()[:, part].copy())

    def transposed(self) -> StoredTensor:
        """A quantised matrix becomes floats, since its blocks lie along its rows."""
        if KERNEL_FORMATS[self.format].is_quantised:
            return self.convert("F16").transposed()

        def read() -> Bytes:
            values = self.read().view(f"u{KERNEL_FORMATS[self.format].block_bytes}")
            return np.ascontiguousarray(values.T).view(np.uint8)

        return StoredTensor(self.format, self.shape[::-1], read)

    def __getitem__(self, index: int) -> StoredTensor:
        """Return one tensor of a stack."""
        count = math.prod(self.shape[1:-1])
        part = slice(index * count, (index + 1) * count)
        return StoredTensor(self.format, self.shape[1:], self._reading(part))

    def _reading(self, chosen: slice | NDArray[np.intp]) -> Callable[[], Bytes]:
        in_parts = self.read if isinstance(self.read, FileRows | ComputedRows) else None
        if in_parts and isinstance(chosen, slice) and chosen.step is None:
            return in_parts.part(chosen)
        return lambda: self.read()[chosen]

    def convert(self, target: str) -> StoredTensor:
        """Return the tensor in another format, to which it is converted as it is read."""

        def read() -> Bytes:
            read_rows = self.row_reader()
            count = math.prod(self.shape[:-1])
            step = max(1, _VALUES_AT_ONCE // self.shape[-1])
            converted = np.empty((count, result.nbytes // count), np.uint8)
            for start in range(0, count, step):
                values = decode(read_rows(slice(start, start + step)), self.format)
                converted[start : start + step] = encode(values, target)
            return converted

        result = StoredTensor(target, self.shape, read)
        return result


def from_floats(values: NDArray[np.float32]) -> StoredTensor:
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    return StoredTensor("F32", values.shape, lambda: rows.view(np.uint8))


def computed(shape: tuple[int, ...], compute: Callable[[], NDArray[np.float32]]) -> StoredTensor:
    """Return a tensor whose floats are computed only when it is read."""
    return StoredTensor("F32", shape, lambda: from_floats(compute().reshape(shape)).read())


def concatenated(parts: Sequence[StoredTensor]) -> StoredTensor:
    """Join vectors, or put matrices one above the other. Mixed formats become F16."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    if any(part.shape[1:] != shape[1:] for part in parts):
        raise ValueError(f"tensors of {[part.shape for part in parts]} cannot be joined")
    if len(shape) == 1:
        return computed(shape, lambda: np.concatenate([part.floats() for part in parts]))
    if len({part.format for part in parts}) > 1:
        parts = [part.convert("F16") for part in parts]
    return StoredTensor(
        parts[0].format, shape, lambda: np.concatenate([part.read() for part in parts])
    )


def decode(rows: Bytes, source: str) -> NDArray[np.float32]:
    """Return the floats that rows of bytes in the format `source` stand for."""
    if source == "BF16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if source in ("F16", "F32"):
        return rows.view(np.float16 if source == "F16" else np.float32).astype(np.float32)
    if source == "FP8":
        blocks = np.ascontiguousarray(rows).reshape(-1, KERNEL_FORMATS[source].block_bytes)
        codes = blocks[:, 4:].view(np.int8).astype(np.int16)
        values = (codes >> 3 << (codes & 7)) * blocks[:, :4].copy().view(np.float32)
        return np.asarray(values, np.float32).reshape(len(rows), -1)
    if source in FP8_FORMATS:
        return _eight_bit_floats(source)[rows]
    import gguf

    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[source]), np.float32)


def _eight_bit_floats(source: str) -> NDArray[np.float32]:
    """Return the value of each byte. NumPy has no such types, and torch is slow to import."""
    codes = np.arange(256, dtype=np.uint16)
    if source == "F8_E8M0":
        return np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)
    if source == "F8_E5M2":
        return (codes << 8).view(np.float16).astype(np.float32)
    # As a float16, E4M3's exponent is eight too low.
    halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16)
    values = halves.astype(np.float32) * np.float32(256)
    values[[0x7F, 0xFF]] = np.nan
    return values


def encode(values: NDArray[np.float32], target: str) -> Bytes:
    """Return floats as rows of bytes in the format `target`."""
    if target in ("F16", "F32"):
        return values.astype(np.float16 if target == "F16" else np.float32, "C").view(np.uint8)
    if target in ("Q4_K", "Q6_K"):
        return quantise_k(values, target)
    import gguf

    return np.asarray(gguf.quantize(values, gguf.GGMLQuantizationType[target])).view(np.uint8)
