"""Phi-3 and Phi-4: Llama's block with its matrices stored together, and LongRoPE."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import original_length, rope_settings
from backends.models.layers import GatedMlp, PreNormBlock, SelfAttention, language_model
from backends.models.weights import Weights, parts_of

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


FAMILY = Family(build, GgufLayout("phi3", _gguf_settings, strips_after_special=True))
