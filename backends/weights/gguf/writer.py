"""Writes a GGUF file, whole or not at all, with one tensor in memory at a time."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from backends.contract.errors import StartupError
from backends.contract.sizes import format_size
from backends.weights.gguf.reader import GgufFile


def write_all(files: Iterable[GgufFile], on_written: Callable[[int], object]) -> None:
    """Write several files in turn. If one fails, none stays."""
    with ExitStack() as on_failure:
        for file in files:
            write_gguf(file, on_written)
            on_failure.callback(file.path.unlink)
        on_failure.pop_all()


def write_gguf(file: GgufFile, on_written: Callable[[int], object]) -> None:
    """Write a file to its `path`. `on_written` gets the bytes of each tensor."""
    folder = file.path.parent
    needed = sum(tensor.nbytes for tensor in file.tensors.values())
    try:
        if needed > (free := shutil.disk_usage(folder).free):
            sizes = f"{format_size(needed)}, and {format_size(free)} is free"
            raise StartupError(f"{file.path} would take {sizes}")
        with tempfile.TemporaryDirectory(prefix=f".{file.path.name}-", dir=folder) as scratch:
            unfinished = Path(scratch, "unfinished")
            _write(file, unfinished, on_written)
            unfinished.rename(file.path)
    except OSError as error:
        raise StartupError(f"cannot write {file.path}: {error.strerror or error}") from error


def _write(file: GgufFile, path: Path, on_written: Callable[[int], object]) -> None:
    metadata = dict(file.metadata)
    with closing(gguf.GGUFWriter(path, metadata.pop("general.architecture"))) as writer:
        for key, value in metadata.items():
            writer.add_key_value(key, value, _value_type(value))
        for name, tensor in file.tensors.items():
            # With any numpy type but bytes, the shape is taken as it is.
            kind = gguf.GGMLQuantizationType[tensor.format]
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in file.tensors.values():
            writer.write_tensor_data(tensor.read())
            on_written(tensor.nbytes)


def _value_type(value: Any) -> Any:
    """Return the type in which llama.cpp expects a value: it takes counts and ids as unsigned."""
    if type(value) is int and value >= 0:
        return gguf.GGUFValueType.UINT32
    return gguf.GGUFValueType.get_type(value)
