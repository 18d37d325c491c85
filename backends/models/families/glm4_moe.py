"""GLM-4.5 and later: DeepSeek V3's experts, with plain attention that rotates half of a head."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.families import deepseek_v3
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import bias_settings
from backends.models.layers import SelfAttention
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def build(config: Any, weights: Weights) -> Decoder:
    epsilon = config.rms_norm_eps if config.use_qk_norm else None
    attention = SelfAttention.of(
        config, weights, partial_rope=True, qkv_bias=config.attention_bias, norm_epsilon=epsilon
    )
    return deepseek_v3.decoder_of(config, weights, attention, deepseek_v3.leading_dense(config))


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    has_norms = keys.has_tensor(".attn_q_norm.weight")
    return deepseek_v3.mixture_settings(keys) | bias_settings(keys) | {"use_qk_norm": has_norms}


FAMILY = Family(build, GgufLayout("glm4moe", _gguf_settings, renamed=deepseek_v3.GGUF_NAMES))
