"""Everything that a model's files say, short of the weights themselves."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.models.decoder import Decoder
from backends.models.families import MODEL_TYPES, family_of
from backends.models.weights import Weights
from backends.text.tokenizer import Tokenizer
from backends.weights.checkpoint import Checkpoint
from backends.weights.quantising import Quantiser
from backends.weights.safetensors import open_safetensors


@dataclass(frozen=True)
class ModelSource:
    path: Path
    config: Any
    generation_config: Mapping[str, Any]
    tokenizer: Tokenizer | None
    open_weights: Callable[[], Checkpoint]
    quantization: str | None = None

    @cached_property
    def decoder(self) -> Decoder:
        """Checks the weights against the config, and reads none of them. Raises
        `UnsupportedModelError` if our own runners cannot run the model."""
        family = family_of(self.config.model_type)
        if getattr(self.config, "quantization_config", None):
            raise UnsupportedModelError("the checkpoint is quantised in a transformers format")
        checkpoint, quantiser = self.open_weights(), Quantiser(self.quantization)
        decoder = family.build(self.config, Weights(checkpoint, quantiser))
        checkpoint.finish()
        quantiser.report()
        return decoder

    @property
    def vision_encoder(self) -> str | None:
        known = self.config.model_type in MODEL_TYPES
        return family_of(self.config.model_type).encoder if known else None

    @property
    def eos_ids(self) -> frozenset[int]:
        found: set[int] = set()
        for ids in (
            self.generation_config.get("eos_token_id"),
            getattr(self.config.get_text_config(), "eos_token_id", None),
            self.tokenizer.eos_id if self.tokenizer else None,
        ):
            found.update([ids] if isinstance(ids, int) else ids or ())
        return frozenset(found)


def open_folder(folder: Path, *, trust_remote_code: bool, with_tokenizer: bool) -> ModelSource:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise StartupError(f"{folder} is not a model: it has no config.json")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise StartupError(f"cannot use {folder / 'config.json'}: {_cause(error)}") from error
    tokenizer = _tokenizer(folder, trust_remote_code) if with_tokenizer else None
    weights = partial(open_safetensors, folder)
    generation = _json(folder / "generation_config.json")
    source = ModelSource(folder, config, generation, tokenizer, weights)
    if tokenizer and source.vision_encoder:
        # The processor's template is the one that knows images.
        template = _json(folder / "chat_template.json").get("chat_template")
        tokenizer.pretrained.chat_template = template or tokenizer.pretrained.chat_template
    return source


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "the model brings its own code, which runs only with --trust-remote-code"
    return one_line(error)[:300]


def _tokenizer(folder: Path, trust_remote_code: bool) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise StartupError(f"cannot load the tokenizer in {folder}: {_cause(error)}") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(loaded) <= len(loaded.added_tokens_decoder) + 1:
        raise StartupError(f"{folder} has no vocabulary: tokenizer.json is missing or empty")
    return Tokenizer(loaded)


def _json(path: Path) -> Mapping[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise StartupError(f"{path} is malformed: {one_line(error)}") from error
