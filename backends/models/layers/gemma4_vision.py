"""Gemma 4's vision tower, and the projection that it shares with the Gemma 4 that has none."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.encoder import Encoder
from backends.models.layers.blocks import SandwichBlock
from backends.models.layers.mlp import activation_of
from backends.models.layers.vision import average_rows, find_scope
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op
from backends.models.weights import Weights
from backends.weights.tensors import StoredTensor, from_floats

# The budgets of tokens for a picture that the models were trained with.
TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
_POSITIONS = "position_embedding_table"


def longest_run(config: Any) -> int:
    """Return the most tokens of a picture, or 0 for the small models, where they are causal."""
    return max(TOKEN_BUDGETS) if config.text_config.use_bidirectional_attention == "vision" else 0


def build_tower(config: Any, weights: Weights) -> Encoder:
    vision = config.vision_config
    width = vision.hidden_size
    if vision.num_key_value_heads != vision.num_attention_heads or vision.head_dim % 4:
        raise UnsupportedModelError("the vision tower's heads are grouped, or have an odd size")
    tower = find_scope(weights, ["vision_tower"], f"patch_embedder.{_POSITIONS}")

    embedder = tower / "patch_embedder"
    patches = ops.Input("patches", 3 * vision.patch_size**2)
    rows: Op = Linear(patches, embedder.matrix("input_proj", width, patches.width))
    tables = embedder.tensor(_POSITIONS, 2, vision.position_embedding_size, width)
    places = [tables[0], tables[1]]
    rows = rows + embed_places(embedder.prefix + _POSITIONS, places, vision.pooling_kernel_size)

    layers = _Layers(vision, ops.Input("angles", vision.head_dim))
    block = SandwichBlock(layers.attention, layers.mlp, vision.rms_norm_eps)
    for index in range(vision.num_hidden_layers):
        rows = block(rows, tower / f"encoder.layers.{index}")

    tokens = average_rows(rows, vision.pooling_kernel_size**2, math.sqrt(width))
    if vision.standardize:
        mean = tower.tensor("std_bias", width)
        tokens = ops.Standardise(tokens, mean, tower.tensor("std_scale", width))
    return project_tokens(config, weights, tokens)


def embed_places(name: str, tables: Sequence[StoredTensor], per_token: int = 1) -> Op:
    """Add up the embeddings of the inputs `column` and `row`, which have a table each.

    A token is `per_token` places wide.
    """
    if tables[0].shape[0] < max(TOKEN_BUDGETS) * per_token:
        raise UnsupportedModelError(f"{name} has too few places for a long picture")
    by_column, by_row = (
        ops.LookUp(ops.Input(axis, 1), Matrix(f"{name}[{axis}]", (table,)))
        for axis, table in zip(("column", "row"), tables, strict=True)
    )
    return by_column + by_row


def project_tokens(config: Any, weights: Weights, tokens: Op) -> Encoder:
    """Return the encoder that ends by making these rows as wide as the decoder's."""
    names = ("embed_vision", "embed_vision.multimodal_embedder")
    embedder = find_scope(weights, names, "embedding_projection.weight")
    normed = ops.RmsNorm(tokens, _ones(tokens.width), config.vision_config.rms_norm_eps)
    shape = config.text_config.hidden_size, tokens.width
    return Encoder({"features": Linear(normed, embedder.matrix("embedding_projection", *shape))})


@dataclass(frozen=True)
class _Layers:
    """The attention and the MLP of the tower's blocks."""

    vision: Any
    angles: Op

    def attention(self, rows: Op, weights: Weights) -> Op:
        heads = self.vision.num_attention_heads
        size = self.vision.head_dim

        def normed(name: str, weight: StoredTensor) -> Op:
            projected = self._linear(rows, weights / name, heads * size)
            return ops.HeadNorm(projected, weight, self.vision.rms_norm_eps)

        # Each half of a head turns within itself. With its middle quarters swapped, a head has
        # the pairs that attention turns.
        quarters = np.arange(heads * size, dtype=np.int32).reshape(heads, 2, 2, -1)
        order = quarters.swapaxes(1, 2).ravel()
        queries = ops.Columns(normed("q_proj", weights.norm("q_norm", size)), order)
        keys = ops.Columns(normed("k_proj", weights.norm("k_norm", size)), order)
        values = normed("v_proj", _ones(size))
        attended = ops.FullAttention(queries, keys, values, size, 1.0, self.angles)
        return self._linear(attended, weights / "o_proj", rows.width)

    def mlp(self, rows: Op, weights: Weights) -> Op:
        gate = self._linear(rows, weights / "gate_proj", self.vision.intermediate_size)
        up = self._linear(rows, weights / "up_proj", self.vision.intermediate_size)
        hidden = ops.Gate(gate, up, activation_of(self.vision.hidden_activation))
        return self._linear(hidden, weights / "down_proj", rows.width)

    def _linear(self, rows: Op, weights: Weights, outputs: int) -> Op:
        matrix = weights.matrix("linear", outputs, rows.width)
        if not self.vision.use_clipped_linears:
            return Linear(rows, matrix)
        return _clipped(Linear(_clipped(rows, weights, "input"), matrix), weights, "output")


def _clipped(rows: Op, weights: Weights, side: str) -> Op:
    low, high = (weights.number(f"{side}_{end}") for end in ("min", "max"))
    if not low <= 0 <= high:
        raise StartupError(f"{weights.name} clips its {side} to a range without zero")
    return ops.Clamp(rows, low, high)


def _ones(size: int) -> StoredTensor:
    return from_floats(np.ones(size, np.float32))
