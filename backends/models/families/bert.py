"""BERT, an encoder: learned positions, attention both ways, a norm after each sum."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout
from backends.models.layers import dense, is_approximate_gelu, layer_norm, pool, retrieval_of
from backends.models.layers.scoring import classify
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
    positions = getattr(config, "position_embedding_type", "absolute")
    if positions != "absolute":
        raise UnsupportedModelError(f"BERT with {positions} positions is not supported")
    body = find_body(weights, "bert", "roberta")
    embeddings = body / "embeddings"
    rows = embed_words(config, embeddings) + embed_segments(config, embeddings)
    rows += embed_positions(config, embeddings, first_position)
    rows = layer_norm(rows, embeddings / "LayerNorm", config.layer_norm_eps)
    for index in range(config.num_hidden_layers):
        rows = block(config, rows, body / f"encoder.layer.{index}")
    length = config.max_position_embeddings - first_position
    return Decoder(finish(config, rows, weights, body), length)


def finish(config: Any, rows: Op, weights: Weights, body: Weights) -> Op:
    """Return each text's embedding, or the result of the model's head."""
    retrieval = retrieval_of(weights)
    pooled = pool(rows, weights)
    if retrieval.task == "embed":
        return pooled
    if retrieval.task == "token_classify":
        return classify(config, pooled, weights, "classifier")
    # RoBERTa's classifier has two layers of its own. BERT's has one, after the pooler.
    if weights.has("classifier.out_proj.weight"):
        first_layer = weights / "classifier"
        last_name = "classifier.out_proj"
    else:
        first_layer = body / "pooler"
        last_name = "classifier"
    # With a cap of 1, this is tanh.
    hidden = ops.SoftCap(dense(pooled, first_layer, "dense", rows.width), 1.0)
    return classify(config, hidden, weights, last_name)


def find_body(weights: Weights, *names: str) -> Weights:
    """Return the encoder's scope, which in a model with a head has one of these names."""
    for name in names:
        if (weights / name).has("embeddings.word_embeddings.weight"):
            return weights / name
    return weights


def _table(config: Any, weights: Weights, name: str, count: int) -> Matrix:
    shape = count, config.hidden_size
    return weights.matrix(f"{name}_embeddings", *shape, least=Precision.AS_STORED)


def embed_words(config: Any, weights: Weights) -> Op:
    shape = config.vocab_size, config.hidden_size
    return ops.Embed(weights.matrix("word_embeddings", *shape, least=Precision.HIGH))


def embed_segments(config: Any, weights: Weights) -> Op:
    table = _table(config, weights, "token_type", config.type_vocab_size)
    # With only one kind of segment, both texts of a pair are of that kind.
    kinds = np.array([0, min(1, config.type_vocab_size - 1)])
    return ops.Embed(replace(table, stack=(table.stack[0].rows(kinds),)), "segment")


def embed_positions(config: Any, weights: Weights, first_position: int) -> Op:
    table = _table(config, weights, "position", config.max_position_embeddings)
    used = table.stack[0].rows(slice(first_position, None))
    return ops.Embed(replace(table, stack=(used,)), "position")


def block(config: Any, rows: Op, weights: Weights, bias: ops.DistanceBias | None = None) -> Op:
    if rows.width % config.num_attention_heads:
        raise StartupError("the attention heads do not add up to the model's width")
    head_dim = rows.width // config.num_attention_heads
    attention = weights / "attention"
    queries = dense(rows, attention / "self", "query", rows.width)
    keys = dense(rows, attention / "self", "key", rows.width)
    values = dense(rows, attention / "self", "value", rows.width)
    attended = ops.Attention(
        queries, keys, values, head_dim, inverse_root(head_dim), rope=None, causal=False, bias=bias
    )
    rows += dense(attended, attention, "output.dense", rows.width)
    rows = layer_norm(rows, attention / "output.LayerNorm", config.layer_norm_eps)

    wide = dense(rows, weights, "intermediate.dense", config.intermediate_size)
    activated = ops.Gelu(wide, is_approximate_gelu(config.hidden_act))
    rows += dense(activated, weights / "output", "dense", rows.width)
    return layer_norm(rows, weights / "output" / "LayerNorm", config.layer_norm_eps)


def gguf_settings(keys: Keys) -> dict[str, Any]:
    if keys.optional("attention.causal", bool):
        raise StartupError(f"{keys.file.path} is a causal encoder, which is not supported")
    return {
        "layer_norm_eps": keys.required("attention.layer_norm_epsilon", float),
        "type_vocab_size": keys.file.optional("tokenizer.ggml.token_type_count", int) or 1,
    }


FAMILY = Family(build, GgufLayout("bert", gguf_settings), is_bidirectional=True)
