"""Everything that a model's files say, short of the weights themselves."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError, one_line
from backends.models.config import VISION_FAMILIES, DecoderConfig, decoder_config
from backends.text.tokenizer import Tokenizer
from backends.weights.safetensors import open_safetensors
from backends.weights.tensors import Checkpoint


@dataclass(frozen=True)
class ModelSource:
    path: Path
    config: Any
    generation_config: Mapping[str, Any]
    tokenizer: Tokenizer | None
    open_weights: Callable[[], Checkpoint]
    # Divisors of the rope frequencies, where a file stores them in place of their recipe.
    rope_divisors: tuple[float, ...] | None = None
    # A vision model's tensors as they are stored; `open_weights` gives only its language model.
    open_vision_weights: Callable[[], Checkpoint] | None = None

    def decoder_config(self) -> DecoderConfig:
        """Raises `UnsupportedModelError` if our decoder cannot run the model."""
        config = decoder_config(self.config)
        if self.rope_divisors is None:
            return config
        pairs = zip(config.rope_frequencies, self.rope_divisors, strict=True)
        return replace(config, rope_frequencies=tuple(each / divisor for each, divisor in pairs))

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
    if (prefix := VISION_FAMILIES.get(config.model_type)) is None:
        return source
    if tokenizer and (template := _json(folder / "chat_template.json").get("chat_template")):
        # The processor's template is the one that knows images.
        tokenizer.pretrained.chat_template = template
    language = partial(_language_weights, folder, prefix)
    return replace(source, open_weights=language, open_vision_weights=weights)


def _language_weights(folder: Path, prefix: str) -> Checkpoint:
    return {
        name.replace(prefix, "model.", 1): tensor
        for name, tensor in open_safetensors(folder).items()
        if name.startswith((prefix, "lm_head."))
    }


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
