"""DeepSeek V3 and R1: latent attention, and experts that a sigmoid router picks from groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import rope_settings, router_settings
from backends.models.layers import (
    GatedMlp,
    LatentAttention,
    Layer,
    MixtureOfExperts,
    PreNormBlock,
    SigmoidRouter,
    WithSharedExpert,
    language_model,
)
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

# llama.cpp's converter stores a tenth of `mscale_all_dim`.
_LOG_MULTIPLIER_UNIT = 0.1


def routed_experts(config: Any, activation: str) -> MixtureOfExperts:
    """Return the mixture whose settings several families have taken from this one."""
    router = None
    scoring = getattr(config, "scoring_func", "sigmoid")
    if scoring not in ("sigmoid", "softmax"):
        raise StartupError(f"the scoring_func {scoring!r} is not supported")
    if scoring == "sigmoid":
        router = SigmoidRouter(groups=config.n_group or 1, kept_groups=config.topk_group or 1)
    elif (config.n_group or 1) > (config.topk_group or 1):
        raise UnsupportedModelError("groups of experts under a softmax are not supported")
    return MixtureOfExperts(
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        activation,
        bool(config.norm_topk_prob),
        sigmoid=router,
        scale=config.routed_scaling_factor,
    )


def decoder_of(config: Any, weights: Weights, attention: Layer, are_dense: list[bool]) -> Decoder:
    """Return the decoder with this attention. The layers that are not dense have experts."""
    activation = config.hidden_act
    plain = GatedMlp(config.intermediate_size, activation)
    shared = GatedMlp(config.moe_intermediate_size * config.n_shared_experts, activation)
    sparse = WithSharedExpert(routed_experts(config, activation), shared)
    blocks = [
        PreNormBlock(attention, plain if is_dense else sparse, config.rms_norm_eps)
        for is_dense in are_dense
    ]
    return language_model(config, weights, blocks)


def leading_dense(config: Any) -> list[bool]:
    return [index < config.first_k_dense_replace for index in range(config.num_hidden_layers)]


def build(config: Any, weights: Weights) -> Decoder:
    return decoder_of(config, weights, LatentAttention.of(config), leading_dense(config))


def mixture_settings(keys: Keys) -> dict[str, Any]:
    dense_layers = keys.optional("leading_dense_block_count", int) or 0
    return router_settings(keys) | {"first_k_dense_replace": dense_layers}


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    rope = rope_settings(keys) | {"partial_rotary_factor": 1.0}
    if "mscale_all_dim" in rope:
        rope["mscale_all_dim"] /= _LOG_MULTIPLIER_UNIT
        rope["mscale"] = rope["mscale_all_dim"]
    rotary_dim = keys.size("rope.dimension_count")
    # Older files have the sizes of a head under the plain names.
    key_dim = keys.size("attention.key_length_mla", keys.size("attention.key_length"))
    value_dim = keys.size("attention.value_length_mla", keys.size("attention.value_length"))
    return mixture_settings(keys) | {
        "rope_parameters": rope,
        "head_dim": rotary_dim,
        "q_lora_rank": keys.optional("attention.q_lora_rank", int) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": key_dim - rotary_dim,
        "v_head_dim": value_dim,
    }


GGUF_NAMES = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
FAMILY = Family(build, GgufLayout("deepseek2", _gguf_settings, renamed=GGUF_NAMES))
