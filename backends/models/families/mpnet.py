"""MPNet: RoBERTa without segments, and with a learned bias on scores for each distance."""

from __future__ import annotations

from typing import Any

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.families import bert
from backends.models.family import Family
from backends.models.layers import layer_norm
from backends.models.weights import Weights
from backends.weights.tensors import from_floats

_FIRST_POSITION = 2
# Each direction has so many buckets. Half of them hold one distance each, and the others grow.
_BUCKETS = 16
_EXACT = _BUCKETS // 2
# From here on, all distances are in the last bucket.
_REACH = 128
_NAMES = {
    "self": "attn",
    "query": "q",
    "key": "k",
    "value": "v",
    "output.dense": "attn.o",
    "output.LayerNorm": "LayerNorm",
}


def _bucket(distance: int) -> int:
    """Return the bucket of a key that lies so far after its query."""
    size = abs(distance)
    bucket = size
    if size >= _EXACT:
        # Two buckets for each doubling. In integers, so that no logarithm decides an edge.
        bucket = min(_EXACT + (size**2 // _EXACT**2).bit_length() - 1, _BUCKETS - 1)
    return bucket + _BUCKETS if distance > 0 else bucket


def build(config: Any, weights: Weights) -> Decoder:
    body = bert.find_body(weights, "mpnet")
    shape = config.relative_attention_num_buckets, config.num_attention_heads
    if shape[0] < 2 * _BUCKETS:
        raise StartupError(f"MPNet needs {2 * _BUCKETS} buckets of distances, not {shape[0]}")
    of_buckets = body.tensor("encoder.relative_attention_bias.weight", *shape).floats()
    of_distances = of_buckets[[_bucket(distance) for distance in range(-_REACH, _REACH + 1)]]
    bias = ops.DistanceBias(from_floats(of_distances.T.ravel()), _REACH)

    embeddings = body / "embeddings"
    rows = bert.embed_words(config, embeddings)
    rows += bert.embed_positions(config, embeddings, _FIRST_POSITION)
    rows = layer_norm(rows, embeddings / "LayerNorm", config.layer_norm_eps)
    for index in range(config.num_hidden_layers):
        rows = bert.block(config, rows, body.renamed(**_NAMES) / f"encoder.layer.{index}", bias)
    length = config.max_position_embeddings - _FIRST_POSITION
    return Decoder(bert.finish(config, rows, weights, body), length)


FAMILY = Family(build, is_bidirectional=True)
