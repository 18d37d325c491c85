"""Gives a model newly trained weights. Its config and its tokenizer stay."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.models.source import ModelSource, quantization_settings, read_config
from backends.weights.lora import CONFIG
from backends.weights.lora.names import LM_HEAD, is_embedding, plain_name
from backends.weights.open_files import OpenFiles
from backends.weights.safetensors import SafetensorsCheckpoint, open_safetensors
from backends.weights.tensors import StoredTensor

# Training or saving may change these, and none of them changes the decoder.
_MAY_DIFFER = {
    "_name_or_path",
    "architectures",
    "transformers_version",
    "dtype",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "quantization_config",
}


def with_weights_in(
    source: ModelSource, folder: Path, opened: OpenFiles, *, trust_remote_code: bool
) -> ModelSource:
    """Return the model with the weights that `save_pretrained` has written to a folder."""
    _require_plain(source)
    if (folder / CONFIG).exists():
        raise StartupError(f"{folder} has an adapter, and not a model's weights; load it as one")
    config = read_config(folder, trust_remote_code=trust_remote_code)
    if name := _first_difference(source.config.to_dict(), config.to_dict()):
        raise StartupError(f"{folder} is another model: its config has another {name}")
    quantization = quantization_settings(config)
    return replace(source, open_weights=lambda: open_safetensors(folder, opened, quantization))


def with_tensors(source: ModelSource, tensors: Mapping[str, StoredTensor]) -> ModelSource:
    """Return the model with some tensors replaced. They are named as its modules have them."""
    _require_plain(source)
    if quantization_settings(source.config):
        raise StartupError("the model's files are quantised, so new weights must be a folder")
    stored = dict(source.open_weights().tensors)
    names = {plain_name(name): name for name in stored}
    given = _by_plain_name(tensors)
    embedding = _embedding_in(given)
    # `named_parameters` leaves a tied head out, and its copy in the files would stay as it was.
    if embedding and LM_HEAD not in given and _stores_tied_head(source.config, stored):
        given[LM_HEAD] = embedding
    for name, tensor in given.items():
        if name in names:
            stored[names[name]] = _in_shape_of(stored[names[name]], name, tensor)
        elif ".lora_" in name:
            raise StartupError(f"{name} belongs to an adapter; give that to load_adapter")
        elif not (name == LM_HEAD and _head_is_embedding(given)):
            raise StartupError(
                f"the model's files have no tensor {name}; "
                "for such a model, give the folder that save_pretrained writes"
            )
    return replace(source, open_weights=lambda: SafetensorsCheckpoint(stored, {}))


def distinct_names(tensors: Mapping[str, StoredTensor]) -> set[str]:
    """Return the tensors' plain names, but for a head that only repeats the embedding."""
    given = _by_plain_name(tensors)
    return given.keys() - {LM_HEAD} if _head_is_embedding(given) else set(given)


def replaces_all(source: ModelSource, tensors: Mapping[str, StoredTensor]) -> bool:
    """Tell whether these tensors leave none of the model's own in use."""
    stored = source.open_weights().tensors
    left = _by_plain_name(stored).keys() - _by_plain_name(tensors).keys()
    return not left or (left == {LM_HEAD} and _stores_tied_head(source.config, stored))


def _require_plain(source: ModelSource) -> None:
    if source.path.is_file() or source.adapter:
        raise StartupError("only a model in safetensors, with no adapter merged, takes new weights")


def _first_difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    for name in sorted((old.keys() & new.keys()) - _MAY_DIFFER):
        if isinstance(old[name], dict) and isinstance(new[name], dict):
            if inner := _first_difference(old[name], new[name]):
                return f"{name}.{inner}"
        elif old[name] != new[name]:
            return name
    return None


def _in_shape_of(old: StoredTensor, name: str, new: StoredTensor) -> StoredTensor:
    if new.shape != old.shape:
        raise StartupError(f"the new {name} is {new.shape}, and the model's {old.shape}")
    return new


def _by_plain_name(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {plain_name(name): tensor for name, tensor in tensors.items()}


def _embedding_in(tensors: Mapping[str, StoredTensor]) -> StoredTensor | None:
    return next((tensor for name, tensor in tensors.items() if is_embedding(name)), None)


def _stores_tied_head(config: Any, stored: Mapping[str, StoredTensor]) -> bool:
    """Tell whether the files have a copy of a tied head, as those of small Qwen3 models do."""
    configs = config, config.get_text_config()
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in configs)
    return is_tied and _head_is_embedding(_by_plain_name(stored))


def _head_is_embedding(tensors: Mapping[str, StoredTensor]) -> bool:
    """Tell whether an LM head is only the tied embedding, which a `state_dict` lists twice."""
    head = tensors.get(LM_HEAD)
    embedding = _embedding_in(tensors)
    if head is None or embedding is None:
        return False
    first = head.read()
    second = embedding.read()
    return first.__array_interface__ == second.__array_interface__ or np.array_equal(first, second)
