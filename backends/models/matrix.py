"""A weight matrix, and the axes along which tensor-parallel ranks split it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backends.weights.tensors import StoredTensor


@dataclass(frozen=True)
class Heads:
    """An axis of attention heads. Each rank takes as many KV heads, with their query heads."""

    heads: int
    kv_heads: int


@dataclass(frozen=True)
class Channels:
    """An axis that ranks split as evenly as the weights' blocks allow. Equal axes split alike."""

    name: str
    width: int


Axis = Heads | Channels


@dataclass(frozen=True, eq=False)
class Origin:
    """The stored matrix that a matrix is cut from, which is what an adapter knows."""

    module: str
    shape: tuple[int, int]
    rows: slice | NDArray[np.intp]
    columns: NDArray[np.int32] | None


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights of [outputs, inputs], or a stack of those with one for each expert.

    Without an axis, every rank has all of it. With `inputs_by`, a rank's product is a partial sum.
    """

    # Unique in its graph: the module's name in transformers, such as `model.layers.0.mlp.up_proj`.
    # A part of a stored matrix adds its own name, as in `...self_attn.qkv_proj[q_proj]`.
    name: str
    stack: tuple[StoredTensor, ...]
    # [outputs], or [expert, outputs].
    bias: StoredTensor | None = None
    outputs_by: Axis | None = None
    inputs_by: Axis | None = None
    # The input that each of its columns meets, if they are stored in another order.
    input_order: NDArray[np.int32] | None = None
    origin: Origin | None = None

    @property
    def outputs(self) -> int:
        return self.stack[0].shape[0]

    @property
    def inputs(self) -> int:
        return self.stack[0].shape[1]

    @property
    def format(self) -> str:
        return self.stack[0].format
