"""Finds the tensors that a family asks for, and checks each against its expected shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.models.matrix import Axis, Matrix
from backends.models.retrieval import Retrieval
from backends.weights.checkpoint import Checkpoint
from backends.weights.quantising import Precision, Quantiser
from backends.weights.tensors import KERNEL_FORMATS, StoredTensor, from_floats

# Takes the experts' name, an expert's number and a name such as `up_proj.weight`.
ExpertFinder = Callable[[Checkpoint, str, int, str], StoredTensor | None]


@dataclass(frozen=True)
class Part:
    """Some outputs of the stored matrix `whole`, which has `outputs` in all."""

    whole: str
    outputs: int
    rows: slice | NDArray[np.intp]


def parts_of(whole: str, **widths: int) -> dict[str, Part]:
    """For matrices that are stored one above the other."""
    parts, start = {}, 0
    for name, width in widths.items():
        parts[name] = Part(whole, sum(widths.values()), slice(start, start := start + width))
    return parts


@dataclass(frozen=True)
class Weights:
    """Reads no matrix. `weights / "mlp"` is the tensors whose names go on with `mlp.`."""

    checkpoint: Checkpoint
    quantiser: Quantiser
    # What the model is to give in the place of logits.
    retrieval: Retrieval | None = None
    prefix: str = ""
    # Some families store a norm's weight less one.
    norm_offset: float = 0
    find_expert: ExpertFinder = field(default=Checkpoint.expert)
    _names: Mapping[str, str] = field(default_factory=dict)
    _parts: Mapping[str, Part] = field(default_factory=dict)

    def __truediv__(self, scope: str) -> Weights:
        name = self._names.get(scope, scope)
        return replace(self, prefix=f"{self.prefix}{name}.") if name else self

    @property
    def name(self) -> str:
        """The name of the module whose tensors these are."""
        return self.prefix.removesuffix(".")

    def renamed(self, **names: str) -> Weights:
        """For a family whose names are not those that the shared layers ask for."""
        return replace(self, _names={**self._names, **names})

    def split(self, **parts: Part) -> Weights:
        return replace(self, _parts={**self._parts, **parts})

    def has(self, name: str) -> bool:
        """Asking counts as using it."""
        return self.checkpoint.get(self.prefix + name) is not None

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        return _checked(self.prefix + name, self.checkpoint.get(self.prefix + name), shape)

    def norm(self, name: str, size: int) -> StoredTensor:
        stored = (self / name).tensor("weight", size)
        return from_floats(stored.floats() + self.norm_offset) if self.norm_offset else stored

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        outputs_by: Axis | None = None,
        inputs_by: Axis | None = None,
        least: Precision = Precision.ANY,
    ) -> Matrix:
        part = self._parts.get(name)
        scope = self / (part.whole if part else name)

        def find(kind: str, *shape: int) -> StoredTensor:
            stored = scope.tensor(kind, part.outputs if part else outputs, *shape)
            return stored.rows(part.rows) if part else stored

        offset = find("bias") if bias else None
        tensor = self.quantiser.convert(f"{scope.prefix}weight", find("weight", inputs), least)
        full_name = f"{scope.name}[{name}]" if part else scope.name
        return Matrix(full_name, (tensor,), offset, outputs_by, inputs_by)

    def experts(
        self,
        name: str,
        count: int,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        outputs_by: Axis | None = None,
        inputs_by: Axis | None = None,
    ) -> Matrix:
        def each(kind: str, *shape: int) -> list[StoredTensor]:
            experts, ending = self.prefix.rstrip("."), f"{name}.{kind}"
            found = (self.find_expert(self.checkpoint, experts, at, ending) for at in range(count))
            return [
                _checked(f"{experts}.{at}.{ending}", one, shape) for at, one in enumerate(found)
            ]

        stack = tuple(
            self.quantiser.convert(self.prefix + name, stored, Precision.ANY)
            for stored in each("weight", outputs, inputs)
        )
        if len(formats := {tensor.format for tensor in stack}) > 1:
            raise StartupError(f"the experts of one layer mix the formats {sorted(formats)}")
        biases = [one.floats() for one in each("bias", outputs)] if bias else None
        return Matrix(
            self.prefix + name,
            stack,
            from_floats(np.stack(biases)) if biases else None,
            outputs_by,
            inputs_by,
        )


def _checked(name: str, tensor: StoredTensor | None, shape: tuple[int, ...]) -> StoredTensor:
    """Formats disagree about axes of length one, so those do not count."""
    if tensor is None:
        raise StartupError(f"the weights lack the tensor {name}")
    cores = [
        [size for size in each[:-1] if size != 1] + [*each[-1:]] for each in (tensor.shape, shape)
    ]
    if cores[0] != cores[1]:
        raise StartupError(f"{name} has the shape {tensor.shape}, but the config says {shape}")
    if tensor.format not in KERNEL_FORMATS:
        raise StartupError(f"{name} is stored as {tensor.format}, which is not supported")
    return tensor if tensor.shape == shape else replace(tensor, shape=shape)
