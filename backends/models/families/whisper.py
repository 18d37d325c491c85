"""Whisper: an encoder of 30 seconds of sound, and a decoder that attends to it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.family import Family, SpeechSupport
from backends.models.layers import dense, is_approximate_gelu, layer_norm
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op
from backends.models.portable import inverse_root
from backends.models.weights import Weights
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor, from_floats

_EPSILON = 1e-5
# Of each convolution.
_TAPS = 3
# Tensors of cross-attention that are part of the encoder's graph.
_IN_THE_ENCODER = ("k_proj.weight", "v_proj.weight", "v_proj.bias")


def build(config: Any, weights: Weights) -> Decoder:
    width = config.d_model
    head_dim = _head_dim(width, config.decoder_attention_heads)
    scale = inverse_root(head_dim)
    decoder = weights / "model.decoder"

    words = decoder.matrix("embed_tokens", config.vocab_size, width, least=Precision.HIGH)
    positions = decoder.matrix(
        "embed_positions", config.max_target_positions, width, least=Precision.AS_STORED
    )
    rows = ops.Embed(words) + ops.Embed(positions, "position")

    for index in range(config.decoder_layers):
        layer = decoder / f"layers.{index}"
        queries, keys, values = _projections(rows, layer)
        attended: Op = ops.Attention(queries, keys, values, head_dim, scale, rope=None)
        rows += dense(attended, layer / "self_attn", "out_proj", width)

        normed = layer_norm(rows, layer / "encoder_attn_layer_norm", _EPSILON)
        queries = ops.scaled(dense(normed, layer / "encoder_attn", "q_proj", width), scale)
        attended = ops.CrossAttention(queries, head_dim, config.max_source_positions, index)
        rows += dense(attended, layer / "encoder_attn", "out_proj", width)
        for name in _IN_THE_ENCODER:
            weights.checkpoint.pass_over(f"{layer.name}.encoder_attn.{name}")

        rows += _mlp(config, rows, layer, config.decoder_ffn_dim)

    hidden = layer_norm(rows, decoder / "layer_norm", _EPSILON)
    head = words
    if not config.tie_word_embeddings:
        head = weights.matrix("proj_out", config.vocab_size, width, least=Precision.HIGH)
    return Decoder(Linear(ops.Select(hidden), head), config.max_target_positions)


def build_encoder(config: Any, weights: Weights) -> Encoder:
    width = config.d_model
    head_dim = _head_dim(width, config.encoder_attention_heads)
    encoder = weights / "model.encoder"

    rows = _convolutions(config, encoder) + ops.Input("positions", width)
    for index in range(config.encoder_layers):
        layer = encoder / f"layers.{index}"
        queries, keys, values = _projections(rows, layer)
        attended = ops.FullAttention(queries, keys, values, head_dim, inverse_root(head_dim))
        rows += dense(attended, layer / "self_attn", "out_proj", width)
        rows += _mlp(config, rows, layer, config.encoder_ffn_dim)
    features = layer_norm(rows, encoder / "layer_norm", _EPSILON)

    # They depend on no token, so they are computed here, once, and not in the decoder's steps.
    outputs = {}
    for index in range(config.decoder_layers):
        attention = weights / f"model.decoder.layers.{index}.encoder_attn"
        keys_name, values_name = ops.CrossAttention.source_names(index)
        outputs[keys_name], outputs[values_name] = _keys_and_values(features, attention)
    return Encoder(outputs)


def encoder_positions(config: Any, weights: Weights) -> StoredTensor:
    table = weights / "model.encoder.embed_positions"
    return table.tensor("weight", config.max_source_positions, config.d_model)


def _convolutions(config: Any, weights: Weights) -> Op:
    """Apply both convolutions, each with its GELU. The second has a stride of two.

    For each tap of the second, the input `frames.TAP` has what the first sees there: three frames
    and then a one, which meets its bias. Where the second sees padding, all of that is zero.
    """
    width = config.d_model
    kernel = (weights / "conv1").tensor("weight", width, config.num_mel_bins, _TAPS)
    bias = (weights / "conv1").tensor("bias", width)

    def with_bias() -> StoredTensor:
        by_frame = kernel.floats().transpose(0, 2, 1).reshape(width, -1)
        return from_floats(np.column_stack([by_frame, bias.floats()]))

    inputs = _TAPS * config.num_mel_bins + 1
    first = StoredTensor("F32", (width, inputs), lambda: with_bias().read())
    first_matrix = Matrix((weights / "conv1").name, (first,))

    products = []
    for tap in range(_TAPS):
        convolved = ops.Gelu(Linear(ops.Input(f"frames.{tap}", inputs), first_matrix))
        products.append(Linear(convolved, _tap_of(weights / "conv2", width, tap)))
    return ops.Gelu(sum(products[1:], start=products[0]))


def _tap_of(weights: Weights, width: int, tap: int) -> Matrix:
    """Return one tap of a convolution as a matrix. The first has the bias."""
    kernel = weights.tensor("weight", width, width, _TAPS)
    tensor = StoredTensor(
        "F32", (width, width), lambda: from_floats(kernel.floats()[:, :, tap]).read()
    )
    matrix = Matrix(f"{weights.name}[{tap}]", (tensor,))
    return replace(matrix, bias=weights.tensor("bias", width)) if tap == 0 else matrix


def _head_dim(width: int, heads: int) -> int:
    if width % (2 * heads):
        raise StartupError(f"a model of width {width} cannot have {heads} even heads")
    return width // heads


def _projections(rows: Op, layer: Weights) -> tuple[Op, Op, Op]:
    """Return the queries, keys and values of a layer's self-attention."""
    normed = layer_norm(rows, layer / "self_attn_layer_norm", _EPSILON)
    queries = dense(normed, layer / "self_attn", "q_proj", rows.width)
    return queries, *_keys_and_values(normed, layer / "self_attn")


def _keys_and_values(rows: Op, attention: Weights) -> tuple[Op, Op]:
    keys = Linear(rows, attention.matrix("k_proj", rows.width, rows.width))
    return keys, dense(rows, attention, "v_proj", rows.width)


def _mlp(config: Any, rows: Op, layer: Weights, mlp_width: int) -> Op:
    normed = layer_norm(rows, layer / "final_layer_norm", _EPSILON)
    wide = dense(normed, layer, "fc1", mlp_width)
    activated = ops.Gelu(wide, is_approximate_gelu(config.activation_function))
    return dense(activated, layer, "fc2", rows.width)


FAMILY = Family(build, speech=SpeechSupport(build_encoder, encoder_positions))
