"""Lays a model's vision tower out as an mmproj file. Nothing is read or written yet."""

from __future__ import annotations

from collections.abc import Mapping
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
from backends.weights.formats import FLOAT_FORMATS
from backends.weights.gguf.reader import GgufFile
from backends.weights.quantising import Quantiser
from backends.weights.tensors import StoredTensor


def projector_layout(source: ModelSource) -> ProjectorLayout:
    model_type = source.config.model_type
    for layout in LAYOUTS:
        if model_type in layout.model_types.values():
            return layout
    raise StartupError(f"the vision tower of a {model_type} cannot be saved as GGUF")


def as_mmproj(source: ModelSource, layout: ProjectorLayout, path: Path) -> GgufFile:
    """Return the file for a model's tower, whose matrices keep the width that they have."""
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
    tensors |= layout.more_tensors(config, source.decoder.ops_of_type(Embed)[0].tensors[0])
    return GgufFile(path, metadata, {name: _stored(name, each) for name, each in tensors.items()})


def check_statement(source: ModelSource, stated: ModelSource) -> None:
    """Refuse a projector with which pictures would be treated otherwise than in `source`."""
    if difference := first_difference(source.vision_tower, stated.vision_tower):
        raise StartupError(f"an mmproj file cannot state this tower's {difference}")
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
        tensors[in_file] = tensor
    return tensors


def _stored(name: str, tensor: StoredTensor) -> StoredTensor:
    """Give a tensor a type that llama.cpp computes with: float32, for all but plain matrices."""
    if len(tensor.shape) != 2 or name == "v.position_embd.weight":
        return tensor.convert("F32")
    return tensor if tensor.format in FLOAT_FORMATS else tensor.convert("F16")
