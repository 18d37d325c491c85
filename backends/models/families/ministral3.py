"""Ministral 3: Mistral, with queries that grow beyond the context it was first trained for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.families import mistral
from backends.models.families.llama import permute, unpermute
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.gguf_settings import original_length, rope_settings
from backends.models.gguf_statements import decoder_keys
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def build(config: Any, weights: Weights) -> Decoder:
    rope = config.rope_parameters
    rate = rope.get("llama_4_scaling_beta")
    growth = ops.QueryGrowth(rate, rope["original_max_position_embeddings"]) if rate else None
    return mistral.build(config, weights, growth)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    rope = rope_settings(keys)
    rate = keys.optional("attention.temperature_scale", float)
    if rate:
        rope |= {
            "llama_4_scaling_beta": rate,
            "original_max_position_embeddings": original_length(keys),
        }
    return {"rope_parameters": rope}


def _gguf_keys(config: Any) -> dict[str, Any]:
    rate = config.rope_parameters.get("llama_4_scaling_beta") or 0
    return decoder_keys(config) | {"attention.temperature_scale": float(rate)}


_SAVING = GgufSaving(_gguf_keys, permute)
FAMILY = Family(build, GgufLayout("mistral3", _gguf_settings, unpermute, saving=_SAVING))
