"""States a transformers config in GGUF's keys: the reverse of `gguf_settings.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from backends.models.rope import context_length, head_size, rope_sections
from backends.models.rope_types import ROPE_TYPES, RopeSettings
from backends.weights.tensors import StoredTensor, from_floats

# Gemma 4's pairs that never turn are divided by this.
_HUGE = 1e30


def decoder_keys(config: Any) -> dict[str, Any]:
    """Return the keys that every causal architecture has, for a model with one rope."""
    return size_keys(config) | rope_keys(config.rope_parameters, head_size(config))


def size_keys(config: Any, *, layer: Any = None) -> dict[str, Any]:
    """Return the sizes. Where layers differ, those of attention are of this `layer`'s config."""
    attention = layer or config
    keys = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": context_length(config),
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": attention.num_key_value_heads,
        "attention.key_length": head_size(attention),
        "attention.value_length": head_size(attention),
    }
    if hasattr(config, "intermediate_size"):
        keys["feed_forward_length"] = config.intermediate_size
    if hasattr(config, "rms_norm_eps"):
        keys["attention.layer_norm_rms_epsilon"] = float(config.rms_norm_eps)
    return keys


def rope_keys(rope: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    """Return a rope's keys. A type that has none is stated by a tensor instead."""
    kind = rope["rope_type"]
    share = 1 if kind == "proportional" else rope.get("partial_rotary_factor", 1)
    keys: dict[str, Any] = {
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_dim * share),
    }
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope.get("factor") or 0)}
    if kind != "yarn":
        return keys
    keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    names = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "mscale_all_dim": "log_multiplier"}
    for name, key in names.items():
        if rope.get(name):
            keys[f"rope.scaling.yarn_{key}"] = float(rope[name])
    return keys


def section_keys(config: Any, usual: Sequence[int]) -> dict[str, Any]:
    return {"rope.dimension_sections": [*rope_sections(config, usual), 0]}


def rope_divisors(rope: Mapping[str, Any], head_dim: int) -> dict[str, StoredTensor]:
    """Return the tensor that slows each pair, for the types of rope that are stated so."""
    if rope["rope_type"] not in ("llama3", "proportional"):
        return {}
    settings = RopeSettings(rope, head_dim, model_context=0)
    inverse_frequencies, _ = ROPE_TYPES[rope["rope_type"]](settings)
    plain = 1 / settings.theta_powers(head_dim)
    divisors = np.full(len(plain), _HUGE, np.float32)
    np.divide(plain, inverse_frequencies, out=divisors, where=inverse_frequencies > 0)
    return {"rope_freqs.weight": from_floats(divisors)}


def expert_keys(config: Any, per_token: int) -> dict[str, Any]:
    return {
        "expert_count": config.num_experts,
        "expert_used_count": per_token,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }
