"""Matches an adapter's updates to a decoder's matrices, for serving it beside its base."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from backends.contract.errors import StartupError
from backends.models.families import family_of
from backends.models.family import GgufLayout, text_config
from backends.models.gguf_orders import Orders, with_columns
from backends.models.matrix import Origin
from backends.models.ops import Linear
from backends.models.source import ModelSource
from backends.weights.lora.adapter import Adapter
from backends.weights.lora.names import plain_name
from backends.weights.lora.update import Update

if TYPE_CHECKING:
    from backends.weights.lora.gguf_adapter import GgufAdapter


class AdapterTargets:
    """The matrices of a model that an adapter may change. It keeps none of the model's files open.

    Its methods return an adapter's updates by the names of the decoder's matrices.
    """

    def __init__(self, source: ModelSource) -> None:
        self._config = text_config(source.config)
        self._is_gguf = source.path.is_file()
        self._shapes: dict[str, tuple[int, int]] = {}
        # For each stored tensor, the matrices that are cut from it.
        self._parts = defaultdict[str, dict[str, Origin]](dict)
        for op in source.decoder.ops_of_type(Linear):
            if op.is_adaptable and (origin := op.matrix.origin):
                self._shapes[f"{origin.module}.weight"] = origin.shape
                self._parts[f"{origin.module}.weight"][op.matrix.name] = origin

    def of_peft(self, adapter: Adapter) -> dict[str, Update]:
        if others := adapter.names - adapter.updates.keys():
            _refuse(min(others))
        updates = self._matched(adapter.updates, {plain_name(name): name for name in self._shapes})
        if self._is_gguf:
            layout = self._layouts()[0]
            stored = self._storing(layout)
            restored = Orders(layout.restore, self._config)
            for name, update in updates.items():
                in_file = stored.of(name, self._shapes[name]).applied(update)
                updates[name] = restored.of(name, self._shapes[name]).applied(in_file)
        return self._cut(updates)

    def of_gguf(self, adapter: GgufAdapter) -> dict[str, Update]:
        layouts = [each for each in self._layouts() if each.architecture == adapter.architecture]
        if not layouts:
            raise StartupError(
                f"{adapter.path} is for the architecture {adapter.architecture}, "
                f"and its base is a {self._config.model_type}"
            )
        layout = layouts[0]
        updates = self._matched(adapter.updates, self._names_in_file(layout))
        orders = Orders(layout.restore, self._config) if self._is_gguf else self._storing(layout)
        for name, update in updates.items():
            order = orders.of(name, self._shapes[name])
            updates[name] = (order if self._is_gguf else order.inverse()).applied(update)
        return self._cut(updates)

    def _matched(
        self, updates: Mapping[str, Update], tensors: Mapping[str, str]
    ) -> dict[str, Update]:
        """Check the updates, and name them as `tensors` does, in the decoder's order."""
        if not updates:
            raise StartupError("the adapter has no LoRA factors")
        for name, update in updates.items():
            if update.lengths:
                raise StartupError("a DoRA adapter can only be merged: serve it as the model")
            if name in tensors:
                shape = update.left.shape[0], update.right.shape[1]
                if shape != (wanted := self._shapes[tensors[name]]):
                    raise StartupError(f"the adapter's {name} is {shape}, and its base's {wanted}")
            # Training on text leaves a vision tower's updates at zero.
            elif update.left.floats().any() and update.right.floats().any():
                _refuse(name)
        return {tensor: updates[name] for name, tensor in tensors.items() if name in updates}

    def _cut(self, updates: Mapping[str, Update]) -> dict[str, Update]:
        """Give each part of a stored matrix its share of the update."""
        parts = {}
        for name, update in updates.items():
            is_covered = np.zeros(self._shapes[name][0], bool)
            for matrix, origin in self._parts[name].items():
                is_covered[origin.rows] = True
                right = update.right
                if origin.columns is not None:
                    right = with_columns(right, origin.columns)
                parts[matrix] = replace(update, left=update.left.rows(origin.rows), right=right)
            if not is_covered.all():
                _refuse(name)
        return parts

    def _layouts(self) -> tuple[GgufLayout, ...]:
        family = family_of(self._config.model_type)
        return (family_of(family.saved_as) if family.saved_as else family).gguf_layouts

    def _storing(self, layout: GgufLayout) -> Orders:
        if layout.saving is None:
            wanted = "a GGUF adapter" if self._is_gguf else "PEFT's folder"
            raise StartupError(
                f"the order of rows in GGUF files of {layout.architecture} is not known to be "
                f"that of safetensors, so this base needs {wanted}"
            )
        return Orders(layout.saving.store, self._config)

    def _names_in_file(self, layout: GgufLayout) -> dict[str, str]:
        """Return the stored tensors' names, by their names in a GGUF file."""
        from backends.weights.gguf.keys import TensorNames

        layers = self._config.num_hidden_layers
        architecture = layout.names_like or layout.architecture
        names = TensorNames(architecture, layers, layers, layout.renamed)
        found = {}
        for name in self._shapes:
            in_file = names.in_file(name) or names.in_file(f"model.{plain_name(name)}")
            found[in_file or name] = name
        return found


def _refuse(name: str) -> NoReturn:
    raise StartupError(
        f"the adapter changes {name}, which is none of its base's dense linear layers. "
        "Check the base, or serve the adapter as the model, which merges it"
    )
