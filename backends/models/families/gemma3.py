"""Gemma 3: a norm on both sides of each layer, and windows with a rope of their own.

Its vision tower is SigLIP. The tokens of a picture see each other in every layer.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.families.qwen3 import normed_attention
from backends.models.family import (
    Family,
    GgufLayout,
    GgufSaving,
    VisionSupport,
    less_one,
    plus_one,
    text_config,
)
from backends.models.gguf_settings import head_dim, rope_settings, window_settings
from backends.models.gguf_statements import rope_keys, size_keys
from backends.models.layers import (
    FULL,
    SLIDING,
    DecoderBuilder,
    GatedMlp,
    SandwichBlock,
    SelfAttention,
    average_rows,
    find_scope,
    layer_windows,
    retrieval_of,
    siglip,
)
from backends.models.matrix import Matrix
from backends.models.portable import inverse_root
from backends.models.weights import Weights
from backends.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


_LAYERS_OF_27B = 62
_PROJECTION = "mm_input_projection_weight"


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    if text.attn_logit_softcapping:
        raise UnsupportedModelError("Gemma 3 with capped attention is not supported")
    # EmbeddingGemma attends both ways. Its config has the distance that a window reaches.
    causal = not text.use_bidirectional_attention
    if not causal:
        retrieval_of(weights)

    def attention(kind: str, window: int | None) -> SelfAttention:
        if window and not causal:
            window += 1
        layer = normed_attention(text, weights, layer_type=kind, window=window, causal=causal)
        return replace(layer, sees_whole_runs=causal)

    layers = zip(text.layer_types, layer_windows(text), strict=True)
    return gemma(text, weights, [attention(kind, window) for kind, window in layers])


def gemma(config: Any, weights: Weights, attentions: list[SelfAttention]) -> Decoder:
    """Return the decoder that Gemma 2 and 3 have alike, given each layer's attention."""
    epsilon = config.rms_norm_eps
    if config.query_pre_attn_scalar <= 0:
        raise StartupError("query_pre_attn_scalar must be positive")
    scale = inverse_root(config.query_pre_attn_scalar)
    mlp = GatedMlp(config.intermediate_size, config.hidden_activation)
    blocks = [SandwichBlock(replace(each, scale=scale), mlp, epsilon) for each in attentions]
    builder = DecoderBuilder(config, replace(weights, norm_offset=1))
    rows = builder.apply_blocks(builder.embed(math.sqrt(config.hidden_size)), blocks)
    return builder.finish(rows, epsilon, cap=config.final_logit_softcapping)


def _patches_per_token_side(config: Any) -> int:
    """Return the side of the square of patches that is averaged into one token."""
    patches = int(config.vision_config.image_size // config.vision_config.patch_size)
    tokens = math.isqrt(config.mm_tokens_per_image)
    if not tokens or tokens**2 != config.mm_tokens_per_image or patches % tokens:
        message = f"{patches} by {patches} patches cannot make {config.mm_tokens_per_image} tokens"
        raise StartupError(message)
    return patches // tokens


def build_tower(config: Any, weights: Weights) -> Encoder:
    vision = config.vision_config
    names = ("vision_tower.vision_model", "vision_tower")
    rows = siglip(vision, find_scope(weights, names, "post_layernorm.weight"))
    tokens = average_rows(rows, _patches_per_token_side(config) ** 2)

    projector = find_scope(weights, ["multi_modal_projector"], _PROJECTION)
    norm = replace(projector, norm_offset=1).norm("mm_soft_emb_norm", tokens.width)
    normed = ops.RmsNorm(tokens, norm, vision.layer_norm_eps)
    stored = projector.tensor(_PROJECTION, tokens.width, config.text_config.hidden_size)
    projection = Matrix(projector.prefix + _PROJECTION, (stored.transposed(),))
    return Encoder({"features": ops.Linear(normed, projection)})


def scores_divisor(keys: Keys, layers_of_27b: int) -> int:
    """Return `query_pre_attn_scalar`, which no key gives. llama.cpp knows the 27B by its depth."""
    if keys.layers == layers_of_27b:
        return keys.size("embedding_length") // keys.size("attention.head_count")
    return head_dim(keys)


def gemma_settings(keys: Keys) -> dict[str, Any]:
    """Return the settings that Gemma 3 and Gemma 4 state alike in GGUF."""
    sliding_theta = keys.optional("rope.freq_base_swa", float) or 1e4
    sliding_rope = {"rope_type": "default", "rope_theta": sliding_theta}
    return window_settings(keys, period=6) | {
        "rope_parameters": {SLIDING: sliding_rope, FULL: rope_settings(keys)},
        "final_logit_softcapping": keys.optional("final_logit_softcapping", float),
    }


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    return gemma_settings(keys) | {"query_pre_attn_scalar": scores_divisor(keys, _LAYERS_OF_27B)}


def _embedder_settings(keys: Keys) -> dict[str, Any]:
    keys.optional("attention.causal", bool)  # llama.cpp attends both ways whatever it says.
    return _gguf_settings(keys) | {"use_bidirectional_attention": True}


def restore(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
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


def store(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    return plus_one(tensor) if name.endswith("norm.weight") else tensor


_SAVING = GgufSaving(lambda config: gemma_keys(config, config), store)
_GGUF = GgufLayout("gemma3", _gguf_settings, restore, suffix="_text", saving=_SAVING)
_EMBEDDER_GGUF = GgufLayout("gemma-embedding", _embedder_settings, restore, suffix="_text")
_VISION = VisionSupport(
    build_tower,
    "gemma3:Gemma3Processor",
    is_optional=True,
    longest_run=lambda config: config.mm_tokens_per_image,
)
FAMILY = Family(build, _GGUF, _VISION, other_gguf=(_EMBEDDER_GGUF,))
