"""Finds out whether two graphs compute alike, if they have alike weights."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from backends.models.graph import Graph
from backends.models.matrix import Channels, Matrix
from backends.models.ops import Op
from backends.weights.tensors import StoredTensor

# A GGUF file rounds its numbers to float32.
_TOLERANCE = 1e-5


def first_difference(graph: Graph, other: Graph, ignored: Collection[str] = ()) -> str | None:
    """Name a setting of an op in which the graphs differ, other than the `ignored` ones."""
    if list(map(type, graph.ops)) != list(map(type, other.ops)):
        return "order of layers"
    for op, other_op in zip(graph.ops, other.ops, strict=True):
        for field in fields(op):
            is_alike = _are_alike(getattr(op, field.name), getattr(other_op, field.name))
            if not is_alike and field.name not in ignored:
                return f"{field.name} of {type(op).__name__}"
    return None


def _are_alike(value: Any, other: Any) -> bool:
    if isinstance(value, Op | Channels):
        return True
    if isinstance(value, float | int) and isinstance(other, float | int):
        return math.isclose(value, other, rel_tol=_TOLERANCE)
    if type(value) is not type(other):
        return False
    if isinstance(value, StoredTensor):
        return bool(value.shape == other.shape)
    if isinstance(value, Matrix):
        return _are_alike((value.stack, value.bias), (other.stack, other.bias))
    if isinstance(value, np.ndarray):
        return np.array_equal(value, other)
    if is_dataclass(value):
        return _are_alike(tuple(vars(value).values()), tuple(vars(other).values()))
    if isinstance(value, tuple):
        return len(value) == len(other) and all(map(_are_alike, value, other))
    return bool(value == other)
