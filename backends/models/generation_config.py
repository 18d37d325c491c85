"""What a model's generation config asks for, beyond its sampling defaults and end tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from backends.contract.errors import StartupError

# Keys that change an answer and that we lack, each with the value at which it does not.
_NEUTRAL: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    # transformers applies it at another point than llama.cpp, and than we do.
    "typical_p": 1,
    "top_h": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_time": None,
    "exponential_decay_length_penalty": None,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "constraints": [],
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "watermarking_config": None,
    "token_healing": False,
    # These come from GGUF files.
    "mirostat": 0,
    "sampler_sequence": "",
}


def check_generation_config(config: Mapping[str, Any]) -> None:
    """Refuse a config that asks for anything that changes answers and that we lack."""
    for key, neutral in _NEUTRAL.items():
        if config.get(key) not in (None, neutral):
            raise _unsupported(key, config[key])
    limit = config.get("max_new_tokens")
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise _unsupported("max_new_tokens", limit)
    suppressed_tokens(config)  # Raises if they are malformed.


def suppressed_tokens(config: Mapping[str, Any]) -> frozenset[int]:
    """Return the tokens that the model must never write."""
    tokens = config.get("suppress_tokens") or []
    if not _are_ids(tokens):
        raise _unsupported("suppress_tokens", tokens)
    words = config.get("bad_words_ids") or []
    if not isinstance(words, list) or not all(map(_is_one_token, words)):
        raise _unsupported("bad_words_ids", words)
    return frozenset([*tokens, *(token for [token] in words)])


def _is_one_token(word: Any) -> bool:
    return _are_ids(word) and len(word) == 1


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) for token in value)


def _unsupported(key: str, value: Any) -> StartupError:
    return StartupError(
        f"the model's generation config sets {key} to {value!r:.80}, which changes answers and is "
        "not supported. To serve the model without it, remove it from a copy of the model's files"
    )
