"""Phi-3 and Phi-4: Llama's block with its matrices stored together, and LongRoPE."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.gguf_settings import original_length, rope_settings
from backends.models.gguf_statements import decoder_keys
from backends.models.layers import GatedMlp, PreNormBlock, SelfAttention, language_model
from backends.models.rope import head_size, read_rope
from backends.models.weights import Weights, parts_of
from backends.weights.tensors import StoredTensor, from_floats

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def build(config: Any, weights: Weights) -> Decoder:
    attention = SelfAttention.of(config, weights, partial_rope=True, window=config.sliding_window)
    query_width = attention.heads * attention.head_dim
    kv_width = attention.kv_heads * attention.head_dim
    width = config.intermediate_size
    weights = weights.split(
        **parts_of("qkv_proj", q_proj=query_width, k_proj=kv_width, v_proj=kv_width),
        **parts_of("gate_up_proj", gate_proj=width, up_proj=width),
    )
    block = PreNormBlock(attention, GatedMlp(width, config.hidden_act), config.rms_norm_eps)
    return language_model(config, weights, [block] * config.num_hidden_layers)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    rope = rope_settings(keys)
    original = original_length(keys)
    factors = {}
    for length in ("long", "short"):
        values = keys.values(f"rope_factors_{length}.weight")
        if values is not None:
            factors[f"{length}_factor"] = values.tolist()
    if factors:
        # The amplitude has a key of its own.
        rope |= factors | {"rope_type": "longrope", "attention_factor": 1.0}
        rope["factor"] = keys.size("context_length") / original
    return {"rope_parameters": rope, "original_max_position_embeddings": original}


def _gguf_keys(config: Any) -> dict[str, Any]:
    rope = read_rope(config, head_size(config), may_be_partial=True)
    return decoder_keys(config) | {
        "attention.sliding_window": config.sliding_window or 0,
        "rope.scaling.original_context_length": config.original_max_position_embeddings,
        "rope.scaling.attn_factor": float(rope.amplitude),
    }


def _rope_factors(config: Any) -> dict[str, StoredTensor]:
    tensors = {}
    for length in ("long", "short"):
        if factors := config.rope_parameters.get(f"{length}_factor"):
            tensors[f"rope_factors_{length}.weight"] = from_floats(np.array(factors, np.float32))
    return tensors


_SAVING = GgufSaving(_gguf_keys, more_tensors=_rope_factors)
_GGUF = GgufLayout("phi3", _gguf_settings, strips_after_special=True, saving=_SAVING)
FAMILY = Family(build, _GGUF)
