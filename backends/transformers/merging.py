"""Merges a LoRA adapter into a model that transformers has loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from backends.contract.errors import StartupError
from backends.weights.checkpoint import Checkpoint
from backends.weights.lora.adapter import Adapter
from backends.weights.lora.experts import ExpertUpdates
from backends.weights.lora.names import plain_name
from backends.weights.tensors import StoredTensor, from_floats


def merge(model: Any, adapter: Adapter, vocabulary: int, stored: Checkpoint | None) -> None:
    """Change the model's tensors. Those in `stored` are finer than the model has them."""
    # A whole module's buffers are saved too, such as a router's bias.
    names = {plain_name(name): name for name in model.state_dict()}
    adapter.require(set(names))
    _check_tied_rows(model, adapter, names)
    stored_names = {plain_name(name): name for name in stored.tensors} if stored else {}
    of_vocabulary = (model.get_input_embeddings(), model.get_output_embeddings())
    sizes_before = [len(module.weight) for module in of_vocabulary if module]
    for plain in sorted({*adapter.whole, *adapter.updates, *adapter.token_rows}):
        module, attribute = _owner(model, names[plain])
        old = getattr(module, attribute)
        base = stored.get(stored_names[plain]) if stored and plain in stored_names else None
        merged = adapter.applied(plain, base or _as_stored(old))
        # Only the vocabulary may have another size.
        fixed = slice(1 if module in of_vocabulary else 0, None)
        if merged.shape[fixed] != old.shape[fixed]:
            raise StartupError(
                f"the adapter's {plain} is {merged.shape}, and its base's {tuple(old.shape)}"
            )
        # A new parameter, since another may be tied to the old one.
        values = torch.from_numpy(merged.floats()).to(old.dtype)
        setattr(module, attribute, torch.nn.Parameter(values, requires_grad=False))
    for changes in adapter.experts.values():
        module, _ = _owner(model, names[f"{changes.name}.{next(iter(changes.stacks))}"])
        _merge_experts(module, changes)
    sizes = [len(module.weight) for module in of_vocabulary if module]
    if sizes != sizes_before and set(sizes) != {vocabulary}:
        raise StartupError(
            f"the adapter's embedding and head have {sizes} tokens, and its config {vocabulary}; "
            "serve the result of peft's merge_and_unload()"
        )


def _check_tied_rows(model: Any, adapter: Adapter, names: Mapping[str, str]) -> None:
    """Refuse trained tokens that PEFT shares with a head whose name we do not know."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    trained = [_owner(model, names[plain])[0] for plain in adapter.token_rows]
    if head and head.weight is embedding.weight and embedding in trained and head not in trained:
        raise StartupError(
            "trainable_token_indices is not supported for this model's tied head; "
            "serve the result of peft's merge_and_unload()"
        )


def _merge_experts(module: Any, changes: ExpertUpdates) -> None:
    shapes = {name: tuple(stack.shape) for name, stack in module.named_parameters(recurse=False)}
    is_transposed = getattr(module, "is_transposed", False)
    for name in changes.stacks:
        stack = getattr(module, name).detach()
        for expert, update in enumerate(changes.of(name, shapes, is_transposed)):
            stack[expert] = torch.from_numpy(update.merged(_as_stored(stack[expert])).floats())


def _owner(model: Any, name: str) -> tuple[Any, str]:
    """Return the module that has a tensor, and the tensor's name within it."""
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def _as_stored(tensor: torch.Tensor) -> StoredTensor:
    return from_floats(tensor.detach().float().numpy())
