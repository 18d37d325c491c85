"""The layers that vision towers share."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.layers.classic import dense, is_approximate_gelu, layer_norm
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op
from backends.models.portable import inverse_root
from backends.models.weights import Weights


def embed_patches(weights: Weights, name: str, width: int, *patch_shape: int) -> Op:
    """Project the input `patches`. A convolution whose stride is its size is one matrix."""
    kernel = (weights / name).tensor("weight", width, *patch_shape)
    inputs = math.prod(patch_shape)
    flat = replace(kernel, shape=(width, inputs), read=lambda: kernel.read().reshape(width, -1))
    bias = (weights / name).tensor("bias", width)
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
        rows = rows + self._attention(normed, weights / "self_attn")
        normed = layer_norm(rows, weights / "layer_norm2", self.epsilon)
        return rows + self._mlp(normed, weights / "mlp")

    def _attention(self, rows: Op, weights: Weights) -> Op:
        if rows.width % (2 * self.heads):
            raise StartupError(f"a tower of width {rows.width} cannot have {self.heads} even heads")
        head_dim = rows.width // self.heads
        queries = dense(rows, weights, "q_proj", rows.width)
        keys = dense(rows, weights, "k_proj", rows.width)
        values = dense(rows, weights, "v_proj", rows.width)
        scale = inverse_root(head_dim)
        attended = ops.FullAttention(queries, keys, values, head_dim, scale, self.angles)
        return dense(attended, weights, "out_proj", rows.width)

    def _mlp(self, rows: Op, weights: Weights) -> Op:
        wide = dense(rows, weights, "fc1", self.mlp_width)
        activated = ops.Gelu(wide, is_approximate_gelu(self.activation))
        return dense(activated, weights, "fc2", rows.width)
