"""Gemma 3's text: a norm on both sides of each layer, and windows with a rope of their own."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from backends.contract.errors import UnsupportedModelError
from backends.models.decoder import Decoder
from backends.models.families.qwen3 import normed_attention
from backends.models.family import Family, GgufLayout, GgufSaving, less_one, plus_one, text_config
from backends.models.gguf_settings import head_dim, rope_settings, window_settings
from backends.models.gguf_statements import rope_keys, size_keys
from backends.models.layers import SLIDING, DecoderBuilder, GatedMlp, layer_windows
from backends.models.ops import Op, RmsNorm
from backends.models.portable import inverse_root
from backends.models.weights import Weights
from backends.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


FULL = "full_attention"
ATTENTION_NORMS = ("input_layernorm", "post_attention_layernorm")
MLP_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm")
# llama.cpp knows the 27B model, which scales its scores in another way, by its depth.
_LAYERS_OF_27B = 62


def between_norms(
    layer: Callable[[Op], Op], rows: Op, weights: Weights, epsilon: float, names: tuple[str, str]
) -> Op:
    """Return norm(layer(norm(rows))), with the weights of these two names."""
    before, after = (weights.norm(name, rows.width) for name in names)
    return RmsNorm(layer(RmsNorm(rows, before, epsilon)), after, epsilon)


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    weights = replace(weights, norm_offset=1)
    if text.use_bidirectional_attention or text.attn_logit_softcapping:
        raise UnsupportedModelError("attention that is capped or bidirectional is not supported")
    epsilon = text.rms_norm_eps
    scale = inverse_root(text.query_pre_attn_scalar)
    mlp = GatedMlp(text.intermediate_size, text.hidden_activation)

    def block(kind: str, window: int | None, rows: Op, weights: Weights) -> Op:
        attention = normed_attention(text, weights, layer_type=kind, window=window, scale=scale)
        attend = partial(attention, weights=weights / "self_attn")
        rows += between_norms(attend, rows, weights, epsilon, ATTENTION_NORMS)
        transform = partial(mlp, weights=weights / "mlp")
        return rows + between_norms(transform, rows, weights, epsilon, MLP_NORMS)

    layers = zip(text.layer_types, layer_windows(text), strict=True)
    blocks = [partial(block, kind, window) for kind, window in layers]
    builder = DecoderBuilder(text, weights)
    rows = builder.apply_blocks(builder.embed(math.sqrt(text.hidden_size)), blocks)
    return builder.finish(rows, epsilon, cap=text.final_logit_softcapping)


def gemma_settings(keys: Keys) -> dict[str, Any]:
    """Return the settings that Gemma 3 and Gemma 4 state alike in GGUF."""
    sliding_theta = keys.optional("rope.freq_base_swa", float) or 1e4
    sliding_rope = {"rope_type": "default", "rope_theta": sliding_theta}
    return window_settings(keys, period=6) | {
        "rope_parameters": {SLIDING: sliding_rope, FULL: rope_settings(keys)},
        "final_logit_softcapping": keys.optional("final_logit_softcapping", float),
    }


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    # No key gives the scale of the scores.
    width_per_head = keys.size("embedding_length") // keys.size("attention.head_count")
    scalar = width_per_head if keys.layers == _LAYERS_OF_27B else head_dim(keys)
    return gemma_settings(keys) | {"query_pre_attn_scalar": scalar}


def _restore(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    return less_one(tensor) if name.endswith("norm.weight") else tensor


def gemma_keys(config: Any, full_layer: Any) -> dict[str, Any]:
    """Return the keys that Gemma 3 and 4 have alike, given the config of a layer with no window."""
    ropes = config.rope_parameters
    keys = size_keys(config, layer=full_layer) | rope_keys(ropes[FULL], full_layer.head_dim)
    return keys | {
        "rope.freq_base_swa": float(ropes[SLIDING]["rope_theta"]),
        "attention.sliding_window": config.sliding_window,
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }


def _store(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    return plus_one(tensor) if name.endswith("norm.weight") else tensor


_SAVING = GgufSaving(lambda config: gemma_keys(config, config), _store)
_GGUF = GgufLayout("gemma3", _gguf_settings, _restore, suffix="_text", saving=_SAVING)
FAMILY = Family(build, _GGUF)
