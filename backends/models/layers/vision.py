"""The layers that vision towers share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.layers.classic import dense, is_approximate_gelu, layer_norm
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op
from backends.models.portable import inverse_root
from backends.models.weights import Weights


def embed_patches(
    weights: Weights, name: str, width: int, *patch_shape: int, has_bias: bool = True
) -> Op:
    """Project the input `patches`. A convolution whose stride is its size is one matrix."""
    kernel = (weights / name).tensor("weight", width, *patch_shape)
    inputs = math.prod(patch_shape)
    flat = replace(kernel, shape=(width, inputs), read=lambda: kernel.read().reshape(width, -1))
    bias = (weights / name).tensor("bias", width) if has_bias else None
    return Linear(ops.Input("patches", inputs), Matrix((weights / name).name, (flat,), bias))


def embed_positions(weights: Weights, name: str, width: int, count: int) -> Op:
    """Mix `count` learned embeddings by the input `positions`, which has a weight for each.

    Pictures differ in size, so a patch may lie between learned positions.
    """
    table = (weights / name).tensor("weight", count, width)
    return Linear(
        ops.Input("positions", count), Matrix((weights / name).name, (table.transposed(),))
    )


@dataclass(frozen=True)
class VisionAttention:
    """Attention in both directions with its projections, under SigLIP's names."""

    heads: int
    # The rotation and the window of each patch, for a tower that has them.
    angles: Op | None = None
    windows: Op | None = None
    bias: bool = True

    def __call__(self, rows: Op, weights: Weights) -> Op:
        if rows.width % (2 * self.heads):
            raise StartupError(f"a tower of width {rows.width} cannot have {self.heads} even heads")

        def project(source: Op, name: str) -> Op:
            return Linear(source, weights.matrix(name, rows.width, rows.width, bias=self.bias))

        head_dim = rows.width // self.heads
        queries, keys, values = (project(rows, name) for name in ("q_proj", "k_proj", "v_proj"))
        scale = inverse_root(head_dim)
        attended = ops.FullAttention(
            queries, keys, values, head_dim, scale, self.angles, self.windows
        )
        return project(attended, "out_proj")


@dataclass(frozen=True)
class VisionBlock:
    """A vision transformer's block under SigLIP's names: attention both ways, then an MLP."""

    heads: int
    mlp_width: int
    activation: str
    epsilon: float
    # The rotation of each patch, for a tower that has one.
    angles: Op | None = None

    def __call__(self, rows: Op, weights: Weights) -> Op:
        normed = layer_norm(rows, weights / "layer_norm1", self.epsilon)
        rows = rows + VisionAttention(self.heads, self.angles)(normed, weights / "self_attn")
        normed = layer_norm(rows, weights / "layer_norm2", self.epsilon)
        return rows + self._mlp(normed, weights / "mlp")

    def _mlp(self, rows: Op, weights: Weights) -> Op:
        wide = dense(rows, weights, "fc1", self.mlp_width)
        activated = ops.Gelu(wide, is_approximate_gelu(self.activation))
        return dense(activated, weights, "fc2", rows.width)


def siglip(vision: Any, weights: Weights) -> Op:
    """Return the normed patches that a SigLIP tower with this config gives."""
    width = vision.hidden_size
    patch_shape = (vision.num_channels, vision.patch_size, vision.patch_size)
    positions = (vision.image_size // vision.patch_size) ** 2
    rows = embed_patches(weights, "embeddings.patch_embedding", width, *patch_shape)
    rows = rows + embed_positions(weights, "embeddings.position_embedding", width, positions)

    block = VisionBlock(
        heads=vision.num_attention_heads,
        mlp_width=vision.intermediate_size,
        activation=vision.hidden_act,
        epsilon=vision.layer_norm_eps,
    )
    for index in range(vision.num_hidden_layers):
        rows = block(rows, weights / f"encoder.layers.{index}")
    return layer_norm(rows, weights / "post_layernorm", vision.layer_norm_eps)


def average_rows(rows: Op, count: int, factor: float = 1.0) -> Op:
    """Return the mean of every `count` consecutive rows, times a factor."""
    return ops.scaled(ops.AddParts(ops.MergeRows(rows, count), count), factor / count)


def find_scope(weights: Weights, names: Sequence[str], tensor: str) -> Weights:
    """Return the first of the scopes that has this tensor, or else the first of all.

    Releases of transformers differ in whether they save `model.` before a scope.
    """
    scopes = [outer / name for name in names for outer in (weights, weights / "model")]
    return next((scope for scope in scopes if scope.has(tensor)), scopes[0])
