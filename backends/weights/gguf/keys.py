"""What a GGUF file's header says about its model."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import gguf

from backends.contract.errors import StartupError
from backends.weights.gguf.reader import GgufFile

_LARGEST_SIZE = 1 << 24
_ARCHITECTURES = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}


class Keys:
    """Reads the keys under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.required("general.architecture", str)

    def size(self, name: str, default: int | None = None, largest: int = _LARGEST_SIZE) -> int:
        absent = f"{self.architecture}.{name}" not in self.file.metadata
        value: int = default if default and absent else self.required(name, int)
        if not 0 < value <= largest:
            key = f"{self.architecture}.{name}"
            raise StartupError(f"in {self.file.path}, {key} is {value}, which cannot be right")
        return value

    def required(self, name: str, kind: type[Any]) -> Any:
        return self.file.required(f"{self.architecture}.{name}", kind)

    def optional(self, name: str, kind: type[Any]) -> Any:
        return self.file.optional(f"{self.architecture}.{name}", kind)

    @property
    def layers(self) -> int:
        return self.size("block_count", largest=len(self.file.tensors))

    @cached_property
    def names(self) -> TensorNames:
        return TensorNames(self.architecture, self.layers)

    def has_tensor(self, name: str) -> bool:
        """By its name in transformers."""
        return self.names.in_file(name) in self.file.tensors


class TensorNames:
    def __init__(self, architecture: str, layers: int) -> None:
        self._map = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], layers)

    def in_file(self, name: str) -> str | None:
        found: str | None = self._map.get_name(name, (".weight", ".bias"))
        return found
