"""DistilBERT: BERT under other names, without segments, and with a ReLU in its classifier."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.families import bert
from backends.models.family import Family
from backends.models.layers import dense, layer_norm, pool, retrieval_of
from backends.models.layers.scoring import classify
from backends.models.ops import Op
from backends.models.weights import Weights

_EPSILON = 1e-12
_LARGEST = float(np.finfo(np.float32).max)
_NAMES = {
    "attention": "",
    "self": "attention",
    "query": "q_lin",
    "key": "k_lin",
    "value": "v_lin",
    "output.dense": "attention.out_lin",
    "output.LayerNorm": "sa_layer_norm",
    "intermediate.dense": "ffn.lin1",
    "output": "",
    "dense": "ffn.lin2",
    "LayerNorm": "output_layer_norm",
}


def build(config: Any, weights: Weights) -> Decoder:
    as_berts = SimpleNamespace(
        num_attention_heads=config.n_heads,
        intermediate_size=config.hidden_dim,
        hidden_act=config.activation,
        layer_norm_eps=_EPSILON,
    )
    body = bert.find_body(weights, "distilbert")
    embeddings = body / "embeddings"
    rows = bert.embed_words(config, embeddings) + bert.embed_positions(config, embeddings, 0)
    rows = layer_norm(rows, embeddings / "LayerNorm", _EPSILON)
    for index in range(config.n_layers):
        rows = bert.block(as_berts, rows, body.renamed(**_NAMES) / f"transformer.layer.{index}")
    return Decoder(_finish(config, rows, weights), config.max_position_embeddings)


def _finish(config: Any, rows: Op, weights: Weights) -> Op:
    task = retrieval_of(weights).task
    pooled = pool(rows, weights)
    if task == "embed":
        return pooled
    if task != "token_classify":
        pooled = ops.Clamp(dense(pooled, weights, "pre_classifier", rows.width), 0, _LARGEST)
    return classify(config, pooled, weights, "classifier")


FAMILY = Family(build, is_bidirectional=True)
