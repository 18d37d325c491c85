"""What a file in `families/` supplies."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from backends.models import portable
from backends.models.decoder import Decoder, DraftHead
from backends.models.encoder import Encoder
from backends.models.gguf_statements import decoder_keys
from backends.models.weights import Weights
from backends.weights.tensors import StoredTensor, from_floats

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


@dataclass(frozen=True)
class GgufSaving:
    """How a family's model is saved as GGUF. Each function takes the language model's config."""

    # Without the architecture's name before them.
    keys: Callable[[Any], dict[str, Any]] = decoder_keys
    # Does to a tensor what llama.cpp's converter does, given its name in transformers.
    store: Callable[[Any, str, StoredTensor], StoredTensor] = lambda config, name, tensor: tensor
    # Those that state settings, by their names in the file.
    more_tensors: Callable[[Any], dict[str, StoredTensor]] = lambda config: {}


@dataclass(frozen=True)
class GgufLayout:
    """How a family's GGUF files differ from its transformers checkpoints."""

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
    saving: GgufSaving | None = None
    # An architecture with the same tensor names, for one that the gguf package does not know.
    names_like: str | None = None
    # Whether it takes the files of its architecture that have experts from another family.
    is_for_experts: bool = False


@dataclass(frozen=True)
class RerankPrompt:
    """The prompt that a language model was trained to rerank with."""

    # With the fields instruction, query and document.
    text: str
    default_instruction: str


@dataclass(frozen=True)
class VisionSupport:
    """How a family takes pictures."""

    # Takes the whole model's config. The tower's outputs are the levels of features, in order.
    build_tower: Callable[[Any, Weights], Encoder]
    # What prepares the tower's inputs, as `module:Class` within `vision/processors`.
    processor: str
    # Whether the model is served for text alone where its tower cannot be loaded.
    is_optional: bool = False
    # Takes the config. Gives the most tokens of a tile if they see each other, and else 0.
    longest_run: Callable[[Any], int] = lambda config: 0
    # The decoder's `mrope_section`, for a config that has none.
    usual_sections: tuple[int, ...] = ()


@dataclass(frozen=True)
class SpeechSupport:
    """How a family takes sound. Its decoder has `CrossAttention` to the encoder's outputs."""

    build_encoder: Callable[[Any, Weights], Encoder]
    # The encoder's input `positions`, which is the same for each run.
    encoder_positions: Callable[[Any, Weights], StoredTensor]


@dataclass(frozen=True)
class Family:
    """All that tidemill knows about one `model_type`."""

    # Builds the decoder from a transformers config, or raises `UnsupportedModelError`.
    build: Callable[[Any, Weights], Decoder]
    gguf: GgufLayout | None = None
    vision: VisionSupport | None = None
    # Such a family pools and cannot generate. It has none of the decoders' settings but the sizes.
    is_bidirectional: bool = False
    # For its rerankers whose files have no chat template that writes a prompt.
    rerank_prompt: RerankPrompt | None = None
    # Builds the layer that drafts tokens, or gives None if the checkpoint has none.
    build_draft_head: Callable[[Any, Weights], DraftHead | None] = lambda config, weights: None
    # The `model_type` whose GGUF layout its files have, where it has none of its own.
    saved_as: str | None = None
    # For its files of further architectures.
    other_gguf: tuple[GgufLayout, ...] = ()
    speech: SpeechSupport | None = None

    @property
    def gguf_layouts(self) -> tuple[GgufLayout, ...]:
        return (self.gguf, *self.other_gguf) if self.gguf else ()


def text_config(config: Any) -> Any:
    """Return the config of the language model, which a vision model's config wraps."""
    if getattr(config, "text_config", None) is None:
        return config
    text = copy.copy(config.text_config)
    is_tied_inside = getattr(text, "tie_word_embeddings", False)
    text.tie_word_embeddings = config.tie_word_embeddings or is_tied_inside
    return text


def plus_one(tensor: StoredTensor) -> StoredTensor:
    return from_floats(tensor.floats() + 1)


def flattened(tensor: StoredTensor) -> StoredTensor:
    return from_floats(tensor.floats().ravel())


def log_of_rates(tensor: StoredTensor) -> StoredTensor:
    """Return a recurrence's `A_log`, for which a GGUF file has -exp(A_log)."""
    return from_floats(portable.elementwise(portable.log, abs(tensor.floats().ravel())))


def restore_mamba(name: str, tensor: StoredTensor) -> StoredTensor:
    """Undo what llama.cpp's converter does to the tensors of Mamba 2."""
    if name.endswith(".A_log"):
        return log_of_rates(tensor)
    return flattened(tensor) if name.endswith((".D", ".norm.weight")) else tensor


def less_one(tensor: StoredTensor) -> StoredTensor:
    """Take back the one that a GGUF file has added to a norm's weight."""
    return from_floats(tensor.floats() - 1)
