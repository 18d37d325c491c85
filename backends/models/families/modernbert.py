"""ModernBERT: a norm before each layer, ropes, a gated MLP, and windows that reach both ways."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import rope_settings
from backends.models.layers import (
    FULL,
    SLIDING,
    GatedMlp,
    SelfAttention,
    is_approximate_gelu,
    layer_norm,
    pool,
    retrieval_of,
)
from backends.models.layers.scoring import classify
from backends.models.ops import Linear, Op
from backends.models.weights import Weights, parts_of
from backends.weights.quantising import Precision

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_FULL_EVERY = 3
_GGUF_CLS_POOLING = 2


def _norm(config: Any, rows: Op, weights: Weights) -> Op:
    return layer_norm(rows, weights, config.norm_eps, has_bias=config.norm_bias)


def _block(config: Any, index: int, rows: Op, weights: Weights) -> Op:
    kind = config.layer_types[index]
    bias = config.attention_bias
    window = config.local_attention // 2 + 1 if kind == SLIDING else None
    attention = SelfAttention.of(
        config,
        weights,
        layer_type=kind,
        window=window,
        causal=False,
        qkv_bias=bias,
        output_bias=bias,
    )
    width = config.intermediate_size
    mlp = GatedMlp(width, config.hidden_activation, config.mlp_bias)
    weights = weights.renamed(o_proj="Wo", down_proj="Wo").split(
        **parts_of("Wqkv", q_proj=rows.width, k_proj=rows.width, v_proj=rows.width),
        **parts_of("Wi", gate_proj=width, up_proj=width),
    )
    # The first block follows the embedding's norm.
    normed = _norm(config, rows, weights / "attn_norm") if index else rows
    rows += attention(normed, weights / "attn")
    return rows + mlp(_norm(config, rows, weights / "mlp_norm"), weights / "mlp")


def _head(config: Any, rows: Op, weights: Weights) -> Op:
    mode: ops.PoolingMode = "mean" if config.classifier_pooling == "mean" else "first"
    if retrieval_of(weights).task == "token_classify":
        mode = "each"
    pooled = ops.Select(rows, (mode,))
    matrix = weights.matrix("head.dense", rows.width, rows.width, bias=config.classifier_bias)
    hidden = ops.Gelu(Linear(pooled, matrix), is_approximate_gelu(config.classifier_activation))
    return classify(config, _norm(config, hidden, weights / "head.norm"), weights, "classifier")


def build(config: Any, weights: Weights) -> Decoder:
    body = weights / "model" if weights.has("model.embeddings.tok_embeddings.weight") else weights
    shape = config.vocab_size, config.hidden_size
    words = body.matrix("embeddings.tok_embeddings", *shape, least=Precision.HIGH)
    rows = _norm(config, ops.Embed(words), body / "embeddings.norm")
    for index in range(config.num_hidden_layers):
        rows = _block(config, index, rows, body / f"layers.{index}")
    rows = _norm(config, rows, body / "final_norm")
    embeds = retrieval_of(weights).task == "embed"
    result = pool(rows, weights) if embeds else _head(config, rows, weights)
    return Decoder(result, config.max_position_embeddings)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    keys.optional("attention.causal", bool)  # llama.cpp attends both ways whatever it says.
    window = keys.optional("attention.sliding_window", int) or 0
    period = keys.size("attention.sliding_window_pattern", _FULL_EVERY) if window else 1
    pooling = keys.optional("classifier.pooling_type", int)
    sliding_theta = keys.optional("rope.freq_base_swa", float) or 1e4
    sliding_rope = {"rope_type": "default", "rope_theta": sliding_theta}
    layer_types = [SLIDING if index % period else FULL for index in range(keys.layers)]
    return {
        "norm_eps": keys.required("attention.layer_norm_epsilon", float),
        "hidden_activation": keys.optional("hidden_activation", str) or "gelu",
        "local_attention": window,
        "layer_types": layer_types,
        "rope_parameters": {SLIDING: sliding_rope, FULL: rope_settings(keys)},
        "classifier_pooling": "cls" if pooling == _GGUF_CLS_POOLING else "mean",
        "cls_token_id": None,
        "sep_token_id": None,
    }


_GGUF = GgufLayout("modern-bert", _gguf_settings, renamed={"classifier": "cls.output"})
FAMILY = Family(build, _GGUF, is_bidirectional=True)
