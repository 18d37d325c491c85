"""Qwen3.5 and later: the gated delta rule in most layers, and gated attention in the others."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.contract.errors import UnsupportedModelError
from backends.models import ops, portable
from backends.models.decoder import Decoder, DraftHead
from backends.models.families import qwen3_vl
from backends.models.families.qwen3 import normed_attention
from backends.models.family import (
    Family,
    GgufLayout,
    GgufSaving,
    VisionSupport,
    less_one,
    log_of_rates,
    plus_one,
    text_config,
)
from backends.models.gguf_settings import bias_settings
from backends.models.gguf_statements import decoder_keys, section_keys
from backends.models.layers import (
    GatedDeltaNet,
    GatedMlp,
    Layer,
    PreNormBlock,
    SelfAttention,
    activation_of,
    language_model,
    prediction_layer,
)
from backends.models.ops import Op
from backends.models.weights import Weights, parts_by_head
from backends.weights.tensors import StoredTensor, from_floats

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_USUAL_SECTIONS = (11, 11, 10)


def gated(
    attention: SelfAttention, rows: Op, weights: Weights, picks: ops.PickRuns | None = None
) -> Op:
    """Attend, with a sigmoid gate on the result. `q_proj` has each head's query, then its gate."""
    size = attention.head_dim
    weights = weights.split(**parts_by_head("q_proj", attention.heads, q_proj=size, gates=size))
    gate = attention.project(rows, weights, "gates", attention.heads)
    attended = attention.attend_to_rows(rows, weights, picks)
    return attention.output(ops.Gate(gate, attended, ops.SIGMOID), rows.width, weights)


def delta_net(config: Any) -> GatedDeltaNet:
    if activation_of(config.hidden_act) != ops.SILU:
        raise UnsupportedModelError(
            f"the convolution's activation {config.hidden_act!r} is not SiLU"
        )
    return GatedDeltaNet(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        config.rms_norm_eps,
        tiled=getattr(config, "tiled_value_heads", False),
    )


def _full_block(config: Any, weights: Weights, mlp: Layer) -> Layer:
    attention = normed_attention(config, weights, partial_rope=True)
    return PreNormBlock(partial(gated, attention), mlp, config.rms_norm_eps)


def hybrid(config: Any, weights: Weights, mlp: Layer) -> Decoder:
    """Return the decoder with this MLP, which is dense or a mixture of experts."""
    linear = PreNormBlock(delta_net(config), mlp, config.rms_norm_eps, "linear_attn")
    full = _full_block(config, weights, mlp)
    blocks = (linear if kind == "linear_attention" else full for kind in config.layer_types)
    return language_model(config, replace(weights, norm_offset=1), blocks)


def draft_head(config: Any, weights: Weights, mlp: Layer) -> DraftHead | None:
    block = _full_block(config, weights, mlp)
    return prediction_layer(config, replace(weights, norm_offset=1), block)


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    return hybrid(text, weights, GatedMlp(text.intermediate_size, text.hidden_act))


def build_draft_head(config: Any, weights: Weights) -> DraftHead | None:
    text = text_config(config)
    return draft_head(text, weights, GatedMlp(text.intermediate_size, text.hidden_act))


def gguf_settings(keys: Keys) -> dict[str, Any]:
    heads = keys.size("ssm.time_step_rank")
    period = keys.size("full_attention_interval", 4)
    if keys.optional("attention.recurrent_layers", list):
        recurrent = keys.sizes("attention.recurrent_layers")
    else:
        recurrent = [(index + 1) % period != 0 for index in range(keys.layers)]
    return bias_settings(keys) | {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": heads,
        # The order stays: the output matrix has it too, within its quantised blocks.
        "tiled_value_heads": True,
    }


def _is_offset_norm(name: str) -> bool:
    is_norm = name.endswith("norm.weight") or name.startswith("mtp.pre_fc_norm_")
    return is_norm and not name.endswith("linear_attn.norm.weight")


def _restore(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    if name.endswith("A_log"):
        return log_of_rates(tensor)
    return less_one(tensor) if _is_offset_norm(name) else tensor


def gguf_keys(config: Any) -> dict[str, Any]:
    keys = decoder_keys(config) | section_keys(config, _USUAL_SECTIONS)
    return keys | {
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
    }


def store(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    if _is_offset_norm(name):
        return plus_one(tensor)
    # Here the value heads of one key head lie side by side. In the file, the key heads take turns.
    heads = np.arange(config.linear_num_value_heads).reshape(config.linear_num_key_heads, -1).T
    size = config.linear_value_head_dim
    channels = (heads.reshape(-1, 1) * size + np.arange(size)).ravel()
    match name.partition(".linear_attn.")[2].removesuffix(".weight"):
        case "A_log":
            return from_floats(-portable.elementwise(portable.exp, tensor.floats()[heads.ravel()]))
        case "dt_bias" | "in_proj_a" | "in_proj_b":
            return tensor.rows(heads.ravel())
        case "in_proj_qkv" | "conv1d" | "in_proj_z":
            before_values = tensor.shape[0] - len(channels)
            return tensor.rows(np.concatenate([np.arange(before_values), before_values + channels]))
        case "out_proj":
            return tensor.transposed().rows(channels).transposed()
    return tensor


GGUF = GgufLayout(
    "qwen35",
    gguf_settings,
    _restore,
    {"linear_attn.dt_bias": "ssm_dt.bias"},
    "_text",
    saving=GgufSaving(gguf_keys, store),
)
VISION = VisionSupport(
    qwen3_vl.build_tower, qwen3_vl.PROCESSOR, is_optional=True, usual_sections=_USUAL_SECTIONS
)
FAMILY = Family(build, GGUF, VISION, build_draft_head=build_draft_head)
