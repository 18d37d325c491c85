"""LFM2 with a mixture of experts in all but its first layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.contract.errors import StartupError
from backends.models.decoder import Decoder
from backends.models.families import lfm2
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import expert_settings, router_settings
from backends.models.layers import GatedMlp, Layer, MixtureOfExperts, SigmoidRouter
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_ROUTER_EPSILON = 1e-6


def build(config: Any, weights: Weights) -> Decoder:
    plain = GatedMlp(config.intermediate_size, "silu")
    bias_name = "expert_bias" if config.use_expert_bias else None
    sparse = MixtureOfExperts(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        "silu",
        config.norm_topk_prob,
        sigmoid=SigmoidRouter(bias_name, epsilon=_ROUTER_EPSILON),
        scale=config.routed_scaling_factor,
    )
    layers = range(len(config.layer_types))
    mlps: list[Layer] = [plain if index < config.num_dense_layers else sparse for index in layers]
    return lfm2.decoder_of(config, weights, mlps)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    router = router_settings(keys)
    if router["scoring_func"] != "sigmoid":
        raise StartupError(f"{keys.file.path} has a router with a softmax, which is not supported")
    return (
        lfm2.gguf_settings(keys)
        | expert_settings(keys)
        | {
            "num_dense_layers": keys.optional("leading_dense_block_count", int) or 0,
            "use_expert_bias": keys.has_tensor(".exp_probs_b.bias"),
            "routed_scaling_factor": router["routed_scaling_factor"],
        }
    )


_NAMES = {
    f"feed_forward.experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")
}
_NAMES["feed_forward.expert_bias"] = "exp_probs_b.bias"
FAMILY = Family(build, GgufLayout("lfm2moe", _gguf_settings, renamed=_NAMES))
