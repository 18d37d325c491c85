"""Reads the headers of a GGUF file, or of all parts of a split one."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np

from backends.contract.errors import StartupError, one_line
from backends.weights.gguf_names import part_names
from backends.weights.open_files import OpenFile, OpenFiles
from backends.weights.tensors import FileRows, StoredTensor

T = TypeVar("T")
_FIRST_READ_BYTES = 1 << 20
_ARRAY = gguf.GGUFValueType.ARRAY
_STRING = gguf.GGUFValueType.STRING


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.metadata.get(key)
        if value is not None and not isinstance(value, kind):
            raise StartupError(f"in {self.path}, {key} is not of type {kind.__name__}")
        return value

    def required(self, key: str, kind: type[T]) -> T:
        value = self.optional(key, kind)
        if value is None:
            raise StartupError(f"{self.path} lacks the key {key}")
        return value


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """Reads a header from an `OpenFile`, and checks every length against the file's size.

    It reads arrays in one go: the base class makes several numpy objects for each token, which
    takes seconds and hundreds of megabytes. It never touches the base class's map of the file.
    """

    def __init__(self, file: OpenFile) -> None:
        # The values of each array, by its offset in the file.
        self.arrays: dict[int, list[Any]] = {}
        self._file = file
        self._header = b""
        self._is_past_header = False
        super().__init__(file.path)

    def _require(self, end: int) -> None:
        if end > self._file.size:
            raise ValueError(
                f"it is truncated: it has {self._file.size} bytes and refers to byte {end}"
            )

    def _bytes(self, start: int, end: int) -> bytes:
        held = len(self._header)
        if end > held:
            self._require(end)
            wanted = min(max(end, 2 * held, _FIRST_READ_BYTES), self._file.size)
            self._header += self._file.read(held, wanted - held).tobytes()
        return self._header[start:end]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        end = int(offset) + kind.itemsize * int(count)
        if not self._is_past_header:
            return np.frombuffer(self._bytes(int(offset), end), kind)
        # The base class keeps each tensor's values, of which only the shape matters here.
        self._require(end)
        return np.broadcast_to(np.zeros(1, kind), int(count))

    def _build_tensors(self, start_offs: int, fields: Any) -> None:
        self._is_past_header = True
        super()._build_tensors(start_offs, fields)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if raw_type != _ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
        end = orig_offs + 12
        if kind == _STRING:
            self._require(end + 8 * count)
            values = []
            for _ in range(count):
                start = end + 8
                end = start + int.from_bytes(self._bytes(end, start), "little")
                values.append(self._bytes(start, end).decode(errors="replace"))
        else:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            values = numbers.tolist()
            end = end + numbers.nbytes
        self.arrays[orig_offs] = values
        return end - orig_offs, [np.array([orig_offs])], [0], [_ARRAY]

    def metadata(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, field in self.fields.items():
            if field.types == [_ARRAY]:
                offset = int(field.parts[-1][0])
                values[name] = self.arrays[offset]
            else:
                values[name] = field.contents()
        return values


def read_gguf(path: Path, opened: OpenFiles | None = None) -> GgufFile:
    paths = [path.with_name(name) for name in part_names(path.name)]
    opened = opened or OpenFiles()
    parts = [_read_part(opened.at(part_path)) for part_path in paths]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    whole = GgufFile(paths[0], parts[0].metadata, tensors)
    count = whole.optional("split.count", int) or 1
    if count != len(parts):
        raise StartupError(f"{path} is one of {count} parts; keep their names (-00001-of-...)")
    return whole


def _stored(file: OpenFile, tensor: Any) -> StoredTensor:
    shape = tuple(reversed(tensor.shape.tolist()))
    rows = FileRows.of(file, tensor.data_offset, tensor.n_bytes, shape)
    return StoredTensor(tensor.tensor_type.name, shape, rows)


def _read_part(file: OpenFile) -> GgufFile:
    path = file.path
    try:
        with np.errstate(all="raise"):
            reader = _Reader(file)
        tensors = {tensor.name: _stored(file, tensor) for tensor in reader.tensors}
        return GgufFile(path, reader.metadata(), tensors)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:
        raise StartupError(f"{path} is not a valid GGUF file: {one_line(error)[:200]}") from error
