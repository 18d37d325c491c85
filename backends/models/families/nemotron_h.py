"""Nemotron-H and Nemotron 3: each block is Mamba 2, attention without a rope, an MLP or experts."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from backends.contract.errors import UnsupportedModelError
from backends.models.decoder import Decoder
from backends.models.families.deepseek_v3 import routed_experts
from backends.models.family import Family, GgufLayout, restore_mamba
from backends.models.gguf_settings import norm_epsilon, router_settings
from backends.models.layers import (
    FULL,
    SQUARED_RELU,
    DecoderBuilder,
    GatedMlp,
    Layer,
    Mamba2,
    SelfAttention,
    WithSharedExpert,
    check_mamba,
)
from backends.models.ops import Linear, Op, RmsNorm
from backends.models.weights import Weights
from backends.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def _mamba(config: Any) -> Layer:
    check_mamba(config.mamba_hidden_act, config.time_step_limit)
    return Mamba2(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_dim=config.ssm_state_size,
        taps=config.conv_kernel,
        epsilon=config.layer_norm_epsilon,
        has_bias=config.use_bias,
        has_convolution_bias=config.use_conv_bias,
    )


def _experts(config: Any, rows: Op, weights: Weights) -> Op:
    """Add a shared MLP and the experts, which may work on narrower rows."""
    routed = routed_experts(config, SQUARED_RELU)
    bias = config.mlp_bias
    shared = GatedMlp(config.moe_shared_expert_intermediate_size, SQUARED_RELU, bias)
    size = config.moe_latent_size
    if not size:
        return WithSharedExpert(routed, shared)(rows, weights)
    narrow = Linear(rows, weights.matrix("fc1_latent_proj", size, rows.width, bias=bias))
    mixed = routed.mix(narrow, routed.scores(rows, weights), weights)
    widened = Linear(mixed, weights.matrix("fc2_latent_proj", rows.width, size, bias=bias))
    return widened + shared(rows, weights / "shared_experts")


def build(config: Any, weights: Weights) -> Decoder:
    if config.mlp_hidden_act != SQUARED_RELU or config.sliding_window:
        raise UnsupportedModelError("Nemotron-H with a window, or without relu2, is not supported")
    epsilon = config.layer_norm_epsilon
    mixers: dict[str, Layer] = {
        "linear_attention": _mamba(config),
        FULL: SelfAttention.of(config, weights, rotates=False),
        "mlp": GatedMlp(config.intermediate_size, SQUARED_RELU, config.mlp_bias),
        "moe": partial(_experts, config),
    }

    def block(kind: str, rows: Op, weights: Weights) -> Op:
        normed = RmsNorm(rows, weights.norm("norm", rows.width), epsilon)
        return rows + mixers[kind](normed, weights / "mixer")

    builder = DecoderBuilder(config, weights.renamed(embed_tokens="embeddings"))
    rows = builder.apply_blocks(
        builder.embed(), [partial(block, kind) for kind in config.layer_types]
    )
    return builder.finish_normed(RmsNorm(rows, builder.body.norm("norm_f", rows.width), epsilon))


def _layer_types(keys: Keys) -> list[str]:
    feeding = "moe" if keys.optional("expert_count", int) else "mlp"
    sizes = zip(
        keys.sizes("feed_forward_length"), keys.sizes("attention.head_count_kv"), strict=True
    )
    kinds = []
    for width, kv_heads in sizes:
        mixing = FULL if kv_heads else "linear_attention"
        kinds.append(feeding if width else mixing)
    return kinds


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    heads = keys.size("ssm.time_step_rank")
    settings = {
        "layers_block_type": _layer_types(keys),
        "intermediate_size": max(keys.sizes("feed_forward_length")),
        "layer_norm_epsilon": norm_epsilon(keys),
        "mlp_bias": keys.has_tensor(".ffn_up.bias"),
        "mamba_num_heads": heads,
        "mamba_head_dim": keys.size("ssm.inner_size") // heads,
        "n_groups": keys.size("ssm.group_count"),
        "ssm_state_size": keys.size("ssm.state_size"),
        "conv_kernel": keys.size("ssm.conv_kernel"),
        "use_conv_bias": keys.has_tensor(".ssm_conv1d.bias"),
    }
    if not keys.optional("expert_count", int):
        return settings
    return (
        settings
        | router_settings(keys)
        | {
            "moe_shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length"),
            "moe_latent_size": keys.optional("moe_latent_size", int) or None,
        }
    )


def _restore(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    return restore_mamba(name, tensor)


_MIXER_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
    **{f"{role}_proj": f"attn_{role}" for role in "qkv"},
    "o_proj": "attn_output",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "gate": "ffn_gate_inp",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "experts.up_proj": "ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "shared_experts.up_proj": "ffn_up_shexp",
    "shared_experts.down_proj": "ffn_down_shexp",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
}
_NAMES = {f"mixer.{name}": in_file for name, in_file in _MIXER_NAMES.items()} | {
    "norm": "attn_norm",
    "model.embeddings": "token_embd",
    "model.norm_f": "output_norm",
}
_GGUF = GgufLayout("nemotron_h", _gguf_settings, _restore, _NAMES)
FAMILY = Family(build, _GGUF, other_gguf=(replace(_GGUF, architecture="nemotron_h_moe"),))
