"""The updates that `target_parameters` gives to all experts of a layer."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.weights.lora.update import Update
from backends.weights.tensors import StoredTensor, computed

# transformers' names for the stacks. Experts have either of the first two.
GATE_UP = "gate_up_proj"
UP = "up_proj"
DOWN = "down_proj"

# The shapes of the stacks, by those names.
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class StackFactors:
    """The factors of one stack. `lora_A` has a run of rows for each expert.

    The columns of `lora_B` go the other way: the first of every expert, then the second, and so on.
    """

    a: StoredTensor
    b: StoredTensor
    rank: int
    scale: float
    # Gives the values of `b`. It keeps the last few, since each expert has a part of every row.
    read_b: Callable[[StoredTensor], NDArray[np.float32]]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the stack of products B @ A."""
        return self.a.shape[0] // self.rank, self.b.shape[0], self.a.shape[1]

    def update(self, expert: int) -> Update:
        count, rows, _ = self.shape
        left = computed((rows, self.rank), lambda: self.read_b(self.b)[:, expert::count])
        right = self.a.rows(slice(expert * self.rank, (expert + 1) * self.rank))
        return Update(left, right, self.scale, None)


@dataclass(frozen=True)
class ExpertUpdates:
    """What an adapter adds to the stacks of the module `name`."""

    name: str
    stacks: Mapping[str, StackFactors]
    peft_version: str

    def of(self, stack: str, shapes: Shapes, is_transposed: bool) -> list[Update]:
        """Return each expert's update of a stack, as transformers lays that out.

        That is [expert, output, input], or [expert, input, output] if it `is_transposed`.
        """
        factors = self.stacks[stack]
        updates = [factors.update(expert) for expert in range(factors.shape[0])]
        if self._are_products_transposed(shapes, is_transposed):
            return [update.transposed() for update in updates]
        return updates

    def _are_products_transposed(self, shapes: Shapes, is_transposed: bool) -> bool:
        """Tell whether a stack gains the transpose of B @ A. PEFT's releases differ in that."""
        products = {stack: factors.shape for stack, factors in self.stacks.items()}
        wanted = {stack: shapes.get(stack) for stack in products}
        transposes = {stack: (shape[0], shape[2], shape[1]) for stack, shape in products.items()}
        if wanted not in (products, transposes):
            raise StartupError(f"the adapter's {self.name} are {products}, and its base's {wanted}")
        if products != transposes:
            return wanted == transposes
        # Square matrices fit either way. Before 0.18, a config has no version.
        release = tuple(map(int, re.findall(r"\d+", self.peft_version)[:3]))
        if release <= (0, 18, 1):
            return True
        if release >= (0, 19, 1):
            return is_transposed
        raise StartupError(
            f"peft {self.peft_version} leaves open how the factors of {self.name} lie; "
            "serve the result of its merge_and_unload()"
        )
