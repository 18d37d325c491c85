"""What a file in `families/` supplies."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.weights import Weights
from backends.weights.tensors import StoredTensor, from_floats

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


@dataclass(frozen=True)
class GgufLayout:
    architecture: str
    # Settings of the transformers config, beyond those that every architecture has.
    settings: Callable[[Keys], dict[str, Any]] = lambda keys: {}
    # Undoes what llama.cpp's converter did to a tensor, given the config and its name there.
    restore: Callable[[Any, str, StoredTensor], StoredTensor] = lambda config, name, tensor: tensor
    # See `TensorNames`.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # Ends the config's `model_type`, where the family's own is that of a vision model.
    suffix: str = ""
    # Whether a special token swallows the white space after it.
    strips_after_special: bool = False


@dataclass(frozen=True)
class RerankPrompt:
    # With the fields instruction, query and document.
    text: str
    default_instruction: str


@dataclass(frozen=True)
class VisionSupport:
    """How a family takes pictures."""

    # From the whole model's config. Its outputs are the levels of features, in order.
    build_tower: Callable[[Any, Weights], Encoder]
    # What prepares the tower's inputs, as `module:Class` within `vision/processors`.
    processor: str
    # Whether the model is served for text alone where its tower cannot be loaded.
    is_optional: bool = False


@dataclass(frozen=True)
class Family:
    # From a transformers config. It raises `UnsupportedModelError` for settings that it lacks.
    build: Callable[[Any, Weights], Decoder]
    gguf: GgufLayout | None = None
    vision: VisionSupport | None = None
    # Such a family pools and cannot generate. It has none of the decoders' settings but the sizes.
    is_bidirectional: bool = False
    # For its rerankers whose files have no template that writes one.
    rerank_prompt: RerankPrompt | None = None


def text_config(config: Any) -> Any:
    """The config of the language model, which a vision model wraps."""
    if getattr(config, "text_config", None) is None:
        return config
    text = copy.copy(config.text_config)
    text.tie_word_embeddings = config.tie_word_embeddings or getattr(
        text, "tie_word_embeddings", False
    )
    return text


def less_one(tensor: StoredTensor) -> StoredTensor:
    """Where transformers adds one to a norm's weight, a GGUF file has it added already."""
    return from_floats(tensor.floats() - 1)
