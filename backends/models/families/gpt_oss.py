"""gpt-oss: attention with sinks, every other layer in a window, and experts with biases."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import expert_settings, rope_settings, window_settings
from backends.models.layers import (
    MixtureOfExperts,
    PreNormBlock,
    SelfAttention,
    language_model,
    layer_windows,
)
from backends.models.weights import Weights
from backends.weights.checkpoint import Checkpoint
from backends.weights.mxfp4 import from_mxfp4
from backends.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def _find_expert(
    checkpoint: Checkpoint, experts: str, index: int, name: str
) -> StoredTensor | None:
    """In safetensors, gates alternate with their up projections, and floats are transposed."""
    projection, kind = name.split(".")
    stored = f"{experts}.{'down_proj' if projection == 'down_proj' else 'gate_up_proj'}"
    if not (bias := checkpoint.get(f"{stored}_bias", index)):
        return checkpoint.expert(experts, index, name)
    if kind == "bias":
        found: StoredTensor | None = bias
    elif blocks := checkpoint.get(f"{stored}_blocks", index):
        found = from_mxfp4(blocks, checkpoint.get(f"{stored}_scales", index))
    else:
        found = (floats := checkpoint.get(stored, index)) and floats.transposed()
    if not found or projection == "down_proj":
        return found
    return found.rows(slice(projection == "up_proj", None, 2))


def build(config: Any, weights: Weights) -> Decoder:
    bias = config.attention_bias
    attention = SelfAttention.of(config, weights, qkv_bias=bias, output_bias=bias, sinks=True)
    activation = ops.Activation(
        "clamped", getattr(config, "swiglu_alpha", 1.702), config.swiglu_limit
    )
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    experts = MixtureOfExperts(*sizes, activation, renormalise=True, bias=True)
    blocks = (
        PreNormBlock(replace(attention, window=window), experts, config.rms_norm_eps)
        for window in layer_windows(config)
    )
    return language_model(
        config, replace(weights.renamed(gate="router"), find_expert=_find_expert), blocks
    )


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings, rope = window_settings(keys, period=2) | expert_settings(keys), rope_settings(keys)
    # No key says so, but the model was trained without rounding the ends of YaRN's ramp.
    rope |= {"truncate": False} if rope["rope_type"] == "yarn" else {}
    return settings | {
        "intermediate_size": settings["moe_intermediate_size"],
        "rope_parameters": rope,
    }


FAMILY = Family(build, GgufLayout("gpt-oss", _gguf_settings))
