"""BERT, which embeds or reranks: learned positions, attention both ways, a norm after each sum."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout
from backends.models.layers import dense, is_approximate_gelu, layer_norm
from backends.models.layers.scoring import score
from backends.models.matrix import Matrix
from backends.models.ops import Op
from backends.models.portable import inverse_root
from backends.models.weights import Weights
from backends.weights.quantising import Precision

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def build(config: Any, weights: Weights, first_position: int = 0) -> Decoder:
    if config.is_decoder:
        raise UnsupportedModelError("BERT as a decoder is not supported")
    retrieval = weights.retrieval
    if retrieval is None:
        raise StartupError("an encoder can only embed or rerank")
    positions = getattr(config, "position_embedding_type", "absolute")
    if positions != "absolute":
        raise UnsupportedModelError(f"BERT with {positions} positions is not supported")
    if config.hidden_size % config.num_attention_heads:
        raise StartupError("the attention heads do not add up to the model's width")

    body = _find_body(weights)
    rows = _embed(config, body / "embeddings", first_position)
    for index in range(config.num_hidden_layers):
        rows = _block(config, rows, body / f"encoder.layer.{index}")
    pooled = ops.Select(rows, retrieval.pooling)
    length = config.max_position_embeddings - first_position
    if retrieval.task == "embed":
        return Decoder(pooled, length)

    # RoBERTa's classifier has two layers of its own. BERT's has one, after the pooler.
    if weights.has("classifier.out_proj.weight"):
        first_layer = weights / "classifier"
        last_name = "classifier.out_proj"
    else:
        first_layer = body / "pooler"
        last_name = "classifier"
    # With a cap of 1, this is tanh.
    hidden = ops.SoftCap(dense(pooled, first_layer, "dense", rows.width), 1.0)
    head = weights.matrix(last_name, 1, rows.width, bias=True)
    return Decoder(score(hidden, head, (0,), retrieval), length)


def _find_body(weights: Weights) -> Weights:
    for name in ("bert", "roberta"):
        if (weights / name).has("embeddings.word_embeddings.weight"):
            return weights / name
    return weights


def _embed(config: Any, weights: Weights, first_position: int) -> Op:
    def table(name: str, count: int, least: Precision = Precision.AS_STORED) -> Matrix:
        return weights.matrix(f"{name}_embeddings", count, config.hidden_size, least=least)

    words = table("word", config.vocab_size, Precision.HIGH)
    segments = table("token_type", config.type_vocab_size)
    positions = table("position", config.max_position_embeddings)
    # With only one kind of segment, both texts of a pair are of that kind.
    kinds = np.array([0, min(1, config.type_vocab_size - 1)])
    segments = replace(segments, stack=(segments.stack[0].rows(kinds),))
    positions = replace(positions, stack=(positions.stack[0].rows(slice(first_position, None)),))
    rows = ops.Embed(words) + ops.Embed(segments, "segment") + ops.Embed(positions, "position")
    return layer_norm(rows, weights / "LayerNorm", config.layer_norm_eps)


def _block(config: Any, rows: Op, weights: Weights) -> Op:
    head_dim = rows.width // config.num_attention_heads
    attention = weights / "attention.self"
    queries = dense(rows, attention, "query", rows.width)
    keys = dense(rows, attention, "key", rows.width)
    values = dense(rows, attention, "value", rows.width)
    scale = inverse_root(head_dim)
    attended = ops.Attention(queries, keys, values, head_dim, scale, rope=None, causal=False)
    rows = _add_and_norm(config, rows, attended, weights / "attention.output")

    wide = dense(rows, weights, "intermediate.dense", config.intermediate_size)
    activated = ops.Gelu(wide, is_approximate_gelu(config.hidden_act))
    return _add_and_norm(config, rows, activated, weights / "output")


def _add_and_norm(config: Any, residual: Op, rows: Op, weights: Weights) -> Op:
    total = residual + dense(rows, weights, "dense", residual.width)
    return layer_norm(total, weights / "LayerNorm", config.layer_norm_eps)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    if keys.optional("attention.causal", bool):
        raise StartupError(f"{keys.file.path} is a causal BERT, which is not supported")
    return {
        "layer_norm_eps": keys.required("attention.layer_norm_epsilon", float),
        "type_vocab_size": keys.file.optional("tokenizer.ggml.token_type_count", int) or 1,
    }


FAMILY = Family(build, GgufLayout("bert", _gguf_settings), is_bidirectional=True)
