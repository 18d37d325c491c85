"""Finds the tensors that a family asks for, and checks each against its expected shape."""

from __future__ import annotations

from dataclasses import dataclass, replace

from backends.contract.errors import StartupError
from backends.models.matrix import Axis, Matrix
from backends.weights.checkpoint import Checkpoint
from backends.weights.quantising import Precision, Quantiser
from backends.weights.tensors import KERNEL_FORMATS, StoredTensor


@dataclass(frozen=True)
class Weights:
    """Reads no values. `weights / "mlp"` is the tensors whose names go on with `mlp.`."""

    checkpoint: Checkpoint
    quantiser: Quantiser
    prefix: str = ""
    # Where the layers of the language model are, which a vision model keeps further down.
    body: str = "model"

    def __truediv__(self, scope: str) -> Weights:
        return replace(self, prefix=f"{self.prefix}{scope}.")

    def vector(self, name: str, size: int) -> StoredTensor:
        return self._find(f"{name}.weight", size)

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
        offset = self._find(f"{name}.bias", outputs) if bias else None
        stored = self._find(f"{name}.weight", outputs, inputs)
        tensor = self.quantiser.convert(f"{self.prefix}{name}.weight", stored, least)
        return Matrix((tensor,), offset, outputs_by, inputs_by)

    def experts(
        self,
        name: str,
        count: int,
        outputs: int,
        inputs: int,
        *,
        outputs_by: Axis | None = None,
        inputs_by: Axis | None = None,
    ) -> Matrix:
        stack = []
        for index in range(count):
            found = self.checkpoint.expert(self.prefix.rstrip("."), index, f"{name}.weight")
            whole_name = f"{self.prefix}{index}.{name}.weight"
            stored = _checked(whole_name, found, (outputs, inputs))
            stack.append(self.quantiser.convert(whole_name, stored, Precision.ANY))
        if len(formats := {tensor.format for tensor in stack}) > 1:
            raise StartupError(f"the experts of one layer mix the formats {sorted(formats)}")
        return Matrix(tuple(stack), None, outputs_by, inputs_by)

    def _find(self, name: str, *shape: int) -> StoredTensor:
        return _checked(self.prefix + name, self.checkpoint.get(self.prefix + name), shape)


def _checked(name: str, tensor: StoredTensor | None, shape: tuple[int, ...]) -> StoredTensor:
    if tensor is None:
        raise StartupError(f"the weights lack the tensor {name}")
    if tensor.shape != shape:
        raise StartupError(f"{name} has the shape {tensor.shape}, but the config says {shape}")
    if tensor.format not in KERNEL_FORMATS:
        raise StartupError(f"{name} is stored as {tensor.format}, which is not supported")
    return tensor
