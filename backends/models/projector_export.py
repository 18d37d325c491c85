"""Lays a model's vision tower out as an mmproj file. Nothing is read or written yet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.models.graph_comparison import first_difference
from backends.models.ops import Embed
from backends.models.projectors import LAYOUTS
from backends.models.projectors.layout import ProjectorLayout
from backends.models.source import ModelSource
from backends.models.weights import Weights
from backends.weights.checkpoint import RecordingCheckpoint
from backends.weights.gguf.reader import GgufFile
from backends.weights.quantising import Quantiser
from backends.weights.tensors import StoredTensor, from_floats


def projector_layout(source: ModelSource) -> ProjectorLayout:
    model_type = source.config.model_type
    for layout in LAYOUTS:
        if model_type in layout.model_types.values():
            return layout
    raise StartupError(f"the vision tower of a {model_type} cannot be saved as GGUF")


def as_mmproj(source: ModelSource, layout: ProjectorLayout, path: Path) -> GgufFile:
    """Return the file for a model's tower."""
    config = source.config
    try:
        keys = layout.keys(config, source.image_settings or {})
    except KeyError as error:
        raise StartupError(f"the image processor's config lacks {error}") from error
    keys |= {
        "has_vision_encoder": True,
        "projector_type": layout.projector_type,
        "vision.projection_dim": config.text_config.hidden_size,
    }
    metadata = {"general.architecture": "clip", "general.type": "mmproj"}
    metadata |= {f"clip.{key}": value for key, value in keys.items()}
    tensors = layout.store(config, _used_tensors(source, layout))
    tensors |= {name: _embedding_of(source, token) for name, token in layout.embeddings.items()}
    return GgufFile(path, metadata, {name: _stored(name, each) for name, each in tensors.items()})


def check_statement(source: ModelSource, stated: ModelSource) -> None:
    """Refuse a projector with which pictures would be treated otherwise than in `source`."""
    if difference := first_difference(source.vision_tower, stated.vision_tower):
        raise StartupError(f"an mmproj file cannot state this tower's {difference}")
    assert source.vision
    assert stated.vision
    if source.vision.longest_run(source.config) != stated.vision.longest_run(stated.config):
        raise StartupError("a GGUF file cannot state which of a picture's tokens see each other")
    given = source.image_settings or {}
    for name, value in (stated.image_settings or {}).items():
        if given.get(name) is not None and not _is_close(given[name], value):
            raise StartupError(f"an mmproj file cannot state the image processor's {name}")


def _is_close(given: Any, stated: Any) -> bool:
    if isinstance(stated, Mapping):
        return all(_is_close(given.get(name, value), value) for name, value in stated.items())
    return bool(np.allclose(given, stated))


def _used_tensors(source: ModelSource, layout: ProjectorLayout) -> dict[str, StoredTensor]:
    assert source.vision is not None
    recording = RecordingCheckpoint(source.open_weights())
    source.vision.build_tower(source.config, Weights(recording, Quantiser(None)))
    tensors = {}
    for name, tensor in recording.used.items():
        in_file = layout.in_file(name)
        if in_file is None:
            raise StartupError(f"an mmproj file has no name for the tensor {name}")
        # A file has no tensor without an axis.
        tensors[in_file] = tensor if tensor.shape else replace(tensor, shape=(1,))
    return tensors


def _embedding_of(source: ModelSource, text: str) -> StoredTensor:
    token = source.tokenizer.fast.token_to_id(text) if source.tokenizer else None
    if token is None:
        raise StartupError(f"the model's vocabulary lacks the token {text}")
    [table] = source.decoder.ops_of_type(Embed)[0].table.stack
    return from_floats(table.look_up(np.array([token]))[0])


def _stored(name: str, tensor: StoredTensor) -> StoredTensor:
    """Give a tensor the type that it has in llama.cpp's F16 files."""
    is_plain_matrix = len(tensor.shape) == 2 and not name.startswith("v.position_embd")
    return tensor.convert("F16" if is_plain_matrix else "F32")
