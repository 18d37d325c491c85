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
    """Find an expert's tensor. In safetensors, a gate's rows alternate with its up projection's."""
    projection, kind = name.split(".")
    stored_name = f"{experts}.down_proj" if projection == "down_proj" else f"{experts}.gate_up_proj"
    bias = checkpoint.get(f"{stored_name}_bias", index)
    if bias is None:
        # A GGUF file has the usual layout.
        return checkpoint.expert(experts, index, name)
    tensor = bias if kind == "bias" else _expert_weight(checkpoint, stored_name, index)
    if tensor is None or projection == "down_proj":
        return tensor
    first_row = 0 if projection == "gate_proj" else 1
    return tensor.rows(slice(first_row, None, 2))


def _expert_weight(checkpoint: Checkpoint, name: str, index: int) -> StoredTensor | None:
    blocks = checkpoint.get(f"{name}_blocks", index)
    if blocks:
        return from_mxfp4(blocks, checkpoint.get(f"{name}_scales", index))
    floats = checkpoint.get(name, index)
    return floats.transposed() if floats else None


def build(config: Any, weights: Weights) -> Decoder:
    bias = config.attention_bias
    attention = SelfAttention.of(config, weights, qkv_bias=bias, output_bias=bias, sinks=True)
    activation = ops.Activation(
        "clamped", getattr(config, "swiglu_alpha", 1.702), config.swiglu_limit
    )
    experts = MixtureOfExperts(
        count=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        width=config.intermediate_size,
        activation=activation,
        renormalise=True,
        bias=True,
    )
    blocks = (
        PreNormBlock(replace(attention, window=window), experts, config.rms_norm_eps)
        for window in layer_windows(config)
    )
    weights = replace(weights.renamed(gate="router"), find_expert=_find_expert)
    return language_model(config, weights, blocks)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings = window_settings(keys, period=2) | expert_settings(keys)
    rope = rope_settings(keys)
    if rope["rope_type"] == "yarn":
        # No key says so, but the model was trained without rounding the ends of YaRN's ramp.
        rope["truncate"] = False
    return settings | {
        "intermediate_size": settings["moe_intermediate_size"],
        "rope_parameters": rope,
    }


FAMILY = Family(build, GgufLayout("gpt-oss", _gguf_settings))
