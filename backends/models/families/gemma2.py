"""Gemma 2: a norm on both sides of each layer, capped scores, and a window in every other."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.contract.errors import UnsupportedModelError
from backends.models.decoder import Decoder
from backends.models.families import gemma3
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.gguf_statements import decoder_keys
from backends.models.layers import FULL, SLIDING, SelfAttention, layer_windows
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_LAYERS_OF_27B = 46
# Where a file has no key for them.
_USUAL_WINDOW = 4096
_USUAL_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def build(config: Any, weights: Weights) -> Decoder:
    if config.use_bidirectional_attention:
        raise UnsupportedModelError("Gemma 2 with bidirectional attention is not supported")
    bias = config.attention_bias
    cap = config.attn_logit_softcapping
    attention = SelfAttention.of(config, weights, qkv_bias=bias, output_bias=bias, cap=cap)
    attentions = [replace(attention, window=window) for window in layer_windows(config)]
    return gemma3.gemma(config, weights, attentions)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "query_pre_attn_scalar": gemma3.scores_divisor(keys, _LAYERS_OF_27B)
    }
    for name, usual in _USUAL_CAPS.items():
        settings[name] = keys.optional(name, float) or usual
    window = keys.size("attention.sliding_window", _USUAL_WINDOW)
    kinds = [FULL if index % 2 else SLIDING for index in range(keys.layers)]
    return settings | {"sliding_window": window, "layer_types": kinds}


def _gguf_keys(config: Any) -> dict[str, Any]:
    return decoder_keys(config) | {
        "attention.sliding_window": config.sliding_window,
        "attn_logit_softcapping": float(config.attn_logit_softcapping or 0),
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }


_SAVING = GgufSaving(_gguf_keys, gemma3.store)
FAMILY = Family(build, GgufLayout("gemma2", _gguf_settings, gemma3.restore, saving=_SAVING))
