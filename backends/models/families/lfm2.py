"""LFM2: a short gated convolution in place of attention in most layers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.gguf_statements import decoder_keys
from backends.models.layers import (
    DecoderBuilder,
    GatedMlp,
    Layer,
    PreNormBlock,
    SelfAttention,
    taps_of,
)
from backends.models.ops import Linear, Op
from backends.models.weights import Weights, parts_of
from scheduler.arithmetic import round_up

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


NAMES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "o_proj": "out_proj",
    "norm": "embedding_norm",
}


def convolution(config: Any, rows: Op, weights: Weights) -> Op:
    width = rows.width
    has_bias = config.conv_bias
    parts = parts_of("in_proj", before=width, after=width, signal=width)
    before, after, signal = (
        Linear(rows, weights.split(**parts).matrix(name, width, width, bias=has_bias))
        for name in parts
    )
    taps = taps_of(weights.tensor("conv.weight", width, config.conv_L_cache))
    bias = weights.tensor("conv.bias", width) if has_bias else None
    convolved = ops.Convolve(ops.Gate(before, signal, ops.PRODUCT), taps, bias)
    mixed = ops.Gate(after, convolved, ops.PRODUCT)
    return Linear(mixed, weights.matrix("out_proj", width, width, bias=has_bias))


def _mlp_width(config: Any) -> int:
    if not config.block_auto_adjust_ff_dim:
        return int(config.intermediate_size)
    width = int(2 * config.intermediate_size / 3)
    factor = config.block_ffn_dim_multiplier
    if factor is None:
        return width
    return round_up(int(factor * width), int(config.block_multiple_of))


def decoder_of(config: Any, weights: Weights, mlps: list[Layer]) -> Decoder:
    """Return the decoder whose blocks have these MLPs."""
    epsilon = config.norm_eps
    attention = SelfAttention.of(config, weights, norm_epsilon=epsilon)

    def block(kind: str, mlp: Layer) -> Layer:
        if kind == "conv":
            return PreNormBlock(partial(convolution, config), mlp, epsilon, "conv")
        return PreNormBlock(attention, mlp, epsilon)

    blocks = [block(kind, mlp) for kind, mlp in zip(config.layer_types, mlps, strict=True)]
    builder = DecoderBuilder(config, weights.renamed(**NAMES))
    return builder.finish(builder.apply_blocks(builder.embed(), blocks), epsilon)


def build(config: Any, weights: Weights) -> Decoder:
    mlp: Layer = GatedMlp(_mlp_width(config), "silu")
    return decoder_of(config, weights, [mlp] * len(config.layer_types))


def gguf_settings(keys: Keys) -> dict[str, Any]:
    kv_heads = keys.sizes("attention.head_count_kv")
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": keys.size("shortconv.l_cache"),
        "norm_eps": keys.required("attention.layer_norm_rms_epsilon", float),
        "block_auto_adjust_ff_dim": False,
    }


def _gguf_keys(config: Any) -> dict[str, Any]:
    kv_heads = [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types]
    return decoder_keys(config) | {
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
        "feed_forward_length": _mlp_width(config),
        "shortconv.l_cache": config.conv_L_cache,
    }


FAMILY = Family(build, GgufLayout("lfm2", gguf_settings, saving=GgufSaving(_gguf_keys)))
