"""Reads the headers of a GGUF file, or of all parts of a split one."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np

from backends.contract.errors import StartupError, one_line
from backends.weights.tensors import Bytes, mapped_rows

T = TypeVar("T")
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_ARRAY, _STRING = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING


@dataclass(frozen=True)
class TensorEntry:
    path: Path
    format: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def read(self) -> Bytes:
        return mapped_rows(self.path, self.offset, self.nbytes, self.shape)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.metadata.get(key)
        if value is not None and not isinstance(value, kind):
            raise StartupError(f"in {self.path}, {key} is not of type {kind.__name__}")
        return value

    def required(self, key: str, kind: type[T]) -> T:
        if (value := self.optional(key, kind)) is None:
            raise StartupError(f"{self.path} lacks the key {key}")
        return value


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """Checks every length against the file, and reads arrays in one go: the base class makes
    several numpy objects for each token, which takes seconds and hundreds of megabytes."""

    def __init__(self, path: Path) -> None:
        self.arrays: dict[int, list[Any]] = {}
        super().__init__(path)

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError(
                f"it is truncated: it has {len(self.data)} bytes and refers to byte {end}"
            )

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(int(offset) + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if raw_type != _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        end = orig_offs + 12
        if kind == _STRING:
            self._require(end + 8 * count)
            memory, values = memoryview(self.data), []
            for _ in range(count):
                start = end + 8
                end = start + int.from_bytes(memory[end:start], "little")
                self._require(end)
                values.append(str(memory[start:end], "utf-8", "replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            values, end = numbers.tolist(), end + numbers.nbytes
        self.arrays[orig_offs] = values
        return end - orig_offs, [np.array([orig_offs])], [0], [_ARRAY]

    def metadata(self) -> dict[str, Any]:
        return {
            name: self.arrays[int(field.parts[-1][0])]
            if field.types == [_ARRAY]
            else field.contents()
            for name, field in self.fields.items()
        }


def parts_of(path: Path) -> list[Path]:
    if not (match := _PART.search(path.name)):
        return [path]
    names = (f"-{part:05}-of-{match[1]}" for part in range(1, int(match[1]) + 1))
    return [path.with_name(_PART.sub(name, path.name)) for name in names] or [path]


def read_gguf(path: Path) -> GgufFile:
    paths = parts_of(path)
    parts = [_read_part(each) for each in paths]
    tensors = {name: entry for part in parts for name, entry in part.tensors.items()}
    whole = GgufFile(paths[0], parts[0].metadata, tensors)
    if (count := whole.optional("split.count", int) or 1) != len(parts):
        raise StartupError(f"{path} is one of {count} parts; keep their names (-00001-of-...)")
    return whole


def _read_part(path: Path) -> GgufFile:
    try:
        with np.errstate(all="raise"):
            reader = _Reader(path)
        tensors = {
            each.name: TensorEntry(
                path,
                each.tensor_type.name,
                tuple(reversed(each.shape.tolist())),
                each.data_offset,
                each.n_bytes,
            )
            for each in reader.tensors
        }
        return GgufFile(path, reader.metadata(), tensors)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:
        raise StartupError(f"{path} is not a valid GGUF file: {one_line(error)[:200]}") from error
