"""Finds the tensors that a family asks for, and checks each against its expected shape."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models.matrix import Axis, Matrix, Origin
from backends.models.retrieval import Retrieval
from backends.weights.checkpoint import Checkpoint, ExpertFinder
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.quantising import Precision, Quantiser
from backends.weights.tensors import StoredTensor, from_floats


@dataclass(frozen=True)
class Part:
    """Some rows of the stored matrix `whole`, which has `outputs` rows in all."""

    whole: str
    outputs: int
    rows: slice | NDArray[np.intp]


def parts_of(whole: str, **widths: int) -> dict[str, Part]:
    """Name the parts of a matrix that holds several, one above the other."""
    outputs = sum(widths.values())
    parts = {}
    start = 0
    for name, width in widths.items():
        parts[name] = Part(whole, outputs, slice(start, start + width))
        start += width
    return parts


def parts_by_head(whole: str, heads: int, **sizes: int) -> dict[str, Part]:
    """Name the parts of a matrix that has one head's rows of all parts, and then the next one's."""
    rows = np.arange(heads * sum(sizes.values())).reshape(heads, -1)
    return {
        name: Part(whole, rows.size, rows[:, part.rows].ravel())
        for name, part in parts_of(whole, **sizes).items()
    }


@dataclass(frozen=True)
class Weights:
    """A scope of a checkpoint's tensors. It reads no matrix.

    `weights / "mlp"` is the scope of the tensors whose names go on with `mlp.`.
    """

    checkpoint: Checkpoint
    quantiser: Quantiser
    # How the model embeds or reranks, or None if it generates.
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

    def renamed(self, /, **names: str) -> Weights:
        """Return a scope in which the names that shared layers ask for stand for a family's own."""
        return replace(self, _names={**self._names, **names})

    def split(self, **parts: Part) -> Weights:
        """Return a scope in which these names stand for parts of stored matrices."""
        return replace(self, _parts={**self._parts, **parts})

    def split_if_fused(self, **parts: Part) -> Weights:
        """Like `split`, for those parts that this scope does not store apart."""
        fused = {name: part for name, part in parts.items() if (self / part.whole).has("weight")}
        return self.split(**fused)

    def has(self, name: str) -> bool:
        """Return whether a tensor exists. Asking marks it as used."""
        return self.checkpoint.get(self.prefix + name) is not None

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        return _checked(self.prefix + name, self.checkpoint.get(self.prefix + name), shape)

    def number(self, name: str) -> float:
        """Read a tensor of one value, which may have no axis at all."""
        stored = self.checkpoint.get(self.prefix + name)
        if stored is not None and not stored.shape:
            stored = replace(stored, shape=(1,))
        return float(_checked(self.prefix + name, stored, (1,)).floats().item())

    def norm(self, name: str, size: int) -> StoredTensor:
        """Return a norm's weight, as it multiplies the rows."""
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
        """Return a linear layer's weights, quantised as far as was asked and `least` allows."""
        part = self._parts.get(name)
        scope = self / (part.whole if part else name)
        stored_outputs = part.outputs if part else outputs

        def find(kind: str, *shape: int) -> StoredTensor:
            stored = scope.tensor(kind, stored_outputs, *shape)
            return stored.rows(part.rows) if part else stored

        stored_bias = find("bias") if bias else None
        tensor = self.quantiser.convert(f"{scope.prefix}weight", find("weight", inputs), least)
        full_name = f"{scope.name}[{name}]" if part else scope.name
        input_order = self.checkpoint.input_order(f"{scope.prefix}weight")
        rows = part.rows if part else slice(None)
        origin = Origin(scope.name, (stored_outputs, inputs), rows, input_order)
        return Matrix(full_name, (tensor,), stored_bias, outputs_by, inputs_by, input_order, origin)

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
        """Return one projection of all experts of this scope, as a stack."""
        # Where all experts are stored in one tensor, that has the usual name.
        own_name = self._names.get(name, name)
        if own_name != name and self.has(f"0.{own_name}.weight"):
            name = own_name

        def find_all(kind: str, *shape: int) -> list[StoredTensor]:
            ending = f"{name}.{kind}"
            found = self.checkpoint.stack(self.find_expert, self.name, count, ending)
            return [
                _checked(f"{self.name}.{expert}.{ending}", tensor, shape)
                for expert, tensor in enumerate(found)
            ]

        full_name = self.prefix + name
        names = (f"{self.prefix}{expert}.{name}.weight" for expert in range(count))
        if any(self.checkpoint.input_order(each) is not None for each in names):
            raise UnsupportedModelError(
                "experts with reordered inputs (desc_act) are not supported"
            )
        stack = tuple(
            self.quantiser.convert(full_name, stored, Precision.ANY)
            for stored in find_all("weight", outputs, inputs)
        )
        formats = {tensor.format for tensor in stack}
        if len(formats) > 1:
            raise StartupError(f"the experts of one layer mix the formats {sorted(formats)}")
        biases = None
        if bias:
            biases = from_floats(np.stack([row.floats() for row in find_all("bias", outputs)]))
        return Matrix(full_name, stack, biases, outputs_by, inputs_by)


def _checked(name: str, tensor: StoredTensor | None, shape: tuple[int, ...]) -> StoredTensor:
    """Return the tensor in this shape, or refuse the model."""
    if tensor is None:
        raise StartupError(f"the weights lack the tensor {name}")
    if _squeezed(tensor.shape) != _squeezed(shape):
        raise StartupError(f"{name} has the shape {tensor.shape}, but the config says {shape}")
    if tensor.format not in KERNEL_FORMATS:
        raise StartupError(f"{name} is stored as {tensor.format}, which is not supported")
    return tensor if tensor.shape == shape else replace(tensor, shape=shape)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Drop axes of length one, but for the last: file formats disagree about them."""
    return [size for size in shape[:-1] if size != 1] + list(shape[-1:])
