"""BERT, which embeds or reranks: learned positions, attention both ways, a norm after each sum."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout
from backends.models.layers.scoring import score
from backends.models.ops import Linear, Op
from backends.models.portable import inverse_root
from backends.models.weights import Weights
from backends.weights.quantising import Precision

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_IS_APPROXIMATE = {"gelu": False, "gelu_new": True, "gelu_pytorch_tanh": True}


def build(config: Any, weights: Weights, first_position: int = 0) -> Decoder:
    if config.is_decoder:
        raise UnsupportedModelError("BERT as a decoder is not supported")
    if (retrieval := weights.retrieval) is None:
        raise StartupError("an encoder can only embed or rerank")
    positions = getattr(config, "position_embedding_type", "absolute")
    if config.hidden_act not in _IS_APPROXIMATE or positions != "absolute":
        raise UnsupportedModelError(
            f"{config.hidden_act} with {positions} positions is not supported"
        )
    if config.hidden_size % config.num_attention_heads:
        raise StartupError("the attention heads do not add up to the model's width")
    scopes = (weights / name for name in ("bert", "roberta"))
    body = next((each for each in scopes if each.has("embeddings.word_embeddings.weight")), weights)
    rows = _embedded(config, body / "embeddings", first_position)
    for index in range(config.num_hidden_layers):
        rows = _block(config, rows, body / f"encoder.layer.{index}")
    result: Op = ops.Select(rows, retrieval.pooling)
    if retrieval.task == "rerank":
        has_pooler = not weights.has("classifier.out_proj.weight")
        dense = body / "pooler" if has_pooler else weights / "classifier"
        hidden = ops.SoftCap(_dense(result, dense, "dense", rows.width), 1.0)
        name = "classifier" if has_pooler else "classifier.out_proj"
        result = score(hidden, weights.matrix(name, 1, rows.width, bias=True), (0,), retrieval)
    return Decoder(result, config.max_position_embeddings - first_position)


def _embedded(config: Any, weights: Weights, first_position: int) -> Op:
    words, segments, positions = (
        weights.matrix(f"{name}_embeddings", count, config.hidden_size, least=least)
        for name, count, least in (
            ("word", config.vocab_size, Precision.EIGHT_BITS),
            ("token_type", config.type_vocab_size, Precision.AS_STORED),
            ("position", config.max_position_embeddings, Precision.AS_STORED),
        )
    )
    # With only one kind of segment, both texts of a pair are of that kind.
    kinds = np.array([0, min(1, config.type_vocab_size - 1)])
    segments = replace(segments, stack=(segments.stack[0].rows(kinds),))
    positions = replace(positions, stack=(positions.stack[0].rows(slice(first_position, None)),))
    rows = ops.Embed(words) + ops.Embed(segments, "segment") + ops.Embed(positions, "position")
    return _normed(config, rows, weights)


def _block(config: Any, rows: Op, weights: Weights) -> Op:
    width, size = rows.width, rows.width // config.num_attention_heads
    queries, keys, values = (
        _dense(rows, weights / "attention.self", name, width) for name in ("query", "key", "value")
    )
    seen = ops.Attention(queries, keys, values, size, inverse_root(size), None, causal=False)
    output = weights / "attention.output"
    rows = _normed(config, rows + _dense(seen, output, "dense", width), output)
    wide = _dense(rows, weights, "intermediate.dense", config.intermediate_size)
    active, output = ops.Gelu(wide, _IS_APPROXIMATE[config.hidden_act]), weights / "output"
    return _normed(config, rows + _dense(active, output, "dense", width), output)


def _dense(rows: Op, weights: Weights, name: str, outputs: int) -> Op:
    return Linear(rows, weights.matrix(name, outputs, rows.width, bias=True))


def _normed(config: Any, rows: Op, weights: Weights) -> Op:
    norm = weights / "LayerNorm"
    # The oldest checkpoints have TensorFlow's names.
    names = ("gamma", "beta") if norm.has("gamma") else ("weight", "bias")
    weight, bias = (norm.tensor(name, rows.width) for name in names)
    return ops.LayerNorm(rows, weight, bias, config.layer_norm_eps)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    if keys.optional("attention.causal", bool):
        raise StartupError(f"{keys.file.path} is a causal BERT, which is not supported")
    return {
        "layer_norm_eps": keys.required("attention.layer_norm_epsilon", float),
        "type_vocab_size": keys.file.optional("tokenizer.ggml.token_type_count", int) or 1,
    }


FAMILY = Family(build, GgufLayout("bert", _gguf_settings), is_bidirectional=True)
