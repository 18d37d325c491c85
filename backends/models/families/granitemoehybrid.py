"""Granite 4: Mamba 2 in most layers, and an MLP that may have experts beside it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.families import granite, granitemoe
from backends.models.families.llama import unpermute
from backends.models.family import Family, GgufLayout, restore_mamba
from backends.models.gguf_settings import expert_settings
from backends.models.layers import FULL, GatedMlp, Layer, Mamba2, check_mamba
from backends.models.ops import Op
from backends.models.weights import Weights, parts_of
from backends.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def _mlp(config: Any) -> Layer:
    """Return all that follows a block's mixer. It takes the weights of a whole block."""
    width = config.shared_intermediate_size
    shared = GatedMlp(width, config.hidden_act)
    fused = parts_of("input_linear", gate_proj=width, up_proj=width)
    routed = granitemoe.experts_of(config) if config.num_local_experts else None

    def layer(rows: Op, weights: Weights) -> Op:
        own = (weights / "shared_mlp").renamed(down_proj="output_linear").split_if_fused(**fused)
        dense = shared(rows, own)
        return dense + routed(rows, weights) if routed else dense

    return layer


def build(config: Any, weights: Weights) -> Decoder:
    check_mamba(config.hidden_act, config.time_step_limit)
    mamba = Mamba2(
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        taps=config.mamba_d_conv,
        epsilon=config.rms_norm_eps,
        has_bias=config.mamba_proj_bias,
        has_convolution_bias=config.mamba_conv_bias,
    )
    rotates = config.position_embedding_type == "rope"
    mlp = _mlp(config)
    attending = granite.block_of(
        config, granite.attention_of(config, weights, rotates=rotates), mlp
    )
    scanning = granite.block_of(config, mamba, mlp, "mamba")
    blocks = [scanning if kind == "linear_attention" else attending for kind in config.layer_types]
    return granite.decoder_of(config, weights.renamed(mlp=""), blocks)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    kv_heads = keys.sizes("attention.head_count_kv")
    heads = keys.size("ssm.time_step_rank")
    inner_width = keys.size("ssm.inner_size")
    settings = granite.factor_settings(keys) | {
        "layer_types": [FULL if count else "linear_attention" for count in kv_heads],
        "position_embedding_type": "rope" if granite.has_rope(keys) else None,
        "mamba_n_heads": heads,
        "mamba_d_head": inner_width // heads,
        "mamba_expand": inner_width // keys.size("embedding_length"),
        "mamba_n_groups": keys.size("ssm.group_count"),
        "mamba_d_state": keys.size("ssm.state_size"),
        "mamba_d_conv": keys.size("ssm.conv_kernel"),
        "mamba_conv_bias": keys.has_tensor(".ssm_conv1d.bias"),
    }
    shared_width = keys.optional("expert_shared_feed_forward_length", int)
    if keys.optional("expert_count", int):
        settings |= expert_settings(keys, "num_local_experts")
        return settings | {"shared_intermediate_size": shared_width or 0}
    width = keys.size("feed_forward_length")
    return settings | {"num_local_experts": 0, "shared_intermediate_size": width}


def _restore(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    if ".mamba." in name:
        return restore_mamba(name, tensor)
    return unpermute(config, name, tensor)


def _layout(mlp_ending: str) -> GgufLayout:
    """Return the layout in which the names of the shared MLP's tensors have this ending."""
    names = granitemoe.GGUF_NAMES | {
        "mamba.dt_bias": "ssm_dt.bias",
        "shared_mlp.gate_proj": f"ffn_gate{mlp_ending}",
        "shared_mlp.up_proj": f"ffn_up{mlp_ending}",
        "shared_mlp.output_linear": f"ffn_down{mlp_ending}",
    }
    is_for_experts = bool(mlp_ending)
    return GgufLayout(
        "granitehybrid", _gguf_settings, _restore, names, is_for_experts=is_for_experts
    )


FAMILY = Family(build, _layout(""), other_gguf=(_layout("_shexp"),))
