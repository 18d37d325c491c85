"""What a file in `families/` supplies."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.weights import Weights
from backends.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


@dataclass(frozen=True)
class GgufLayout:
    architecture: str
    # Settings of the transformers config, beyond those that every architecture has.
    settings: Callable[[Keys], dict[str, Any]] = lambda keys: {}
    # Undoes what llama.cpp's converter did to a tensor, given the config and its name there.
    restore: Callable[[Any, str, StoredTensor], StoredTensor] = lambda config, name, tensor: tensor


@dataclass(frozen=True)
class Family:
    # From a transformers config. It raises `UnsupportedModelError` for settings that it lacks.
    build: Callable[[Any, Weights], Decoder]
    gguf: GgufLayout | None = None
    # For a vision model, its encoder as `module:Class` within `vision/encoders`.
    encoder: str | None = None


def text_config(config: Any) -> Any:
    """The config of a vision model's language model."""
    text = copy.copy(config.text_config)
    text.tie_word_embeddings = config.tie_word_embeddings
    return text
