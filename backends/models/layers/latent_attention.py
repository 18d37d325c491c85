"""Multi-head latent attention (MLA), in the form that never expands the latent.

Each head's matrix of keys is applied to its query, and its matrix of values to its result. All
heads then attend to one key: the rotary part, and after it the latent, which is the value too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backends.contract.errors import UnsupportedModelError
from backends.models import ops
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op, RmsNorm
from backends.models.portable import inverse_root
from backends.models.rope import Rope, read_rope
from backends.models.rope_types import yarn_mscale
from backends.models.weights import Part, Weights, parts_by_head, parts_of
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor, from_floats

# Of the two inner norms, whatever the config says of the others.
_EPSILON = 1e-6


@dataclass(frozen=True)
class LatentAttention:
    """Each tensor-parallel rank computes the whole of it."""

    heads: int
    # None if the queries have no latent of their own.
    query_rank: int | None
    latent_dim: int
    # Of a head: the dimensions of a query that do not turn, and those of a value.
    plain_dim: int
    value_dim: int
    rope: Rope
    # Whether the two dimensions that turn together are stored side by side.
    is_interleaved: bool
    scale: float
    has_bias: bool

    @staticmethod
    def of(config: Any) -> LatentAttention:
        sizes = config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim
        if any(size % ops.HeadLinear.SIZE_STEP for size in sizes):
            raise UnsupportedModelError(
                f"the latent attention's sizes {sizes} are not whole blocks"
            )
        scale = inverse_root(config.qk_nope_head_dim + config.qk_rope_head_dim)
        rope = config.rope_parameters
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
            mscale = yarn_mscale(rope["factor"], rope["mscale_all_dim"])
            scale *= mscale * mscale
        return LatentAttention(
            heads=config.num_attention_heads,
            query_rank=config.q_lora_rank,
            latent_dim=config.kv_lora_rank,
            plain_dim=config.qk_nope_head_dim,
            value_dim=config.v_head_dim,
            rope=read_rope(config, config.qk_rope_head_dim),
            is_interleaved=config.rope_interleave,
            scale=scale,
            has_bias=config.attention_bias,
        )

    def __call__(self, rows: Op, weights: Weights) -> Op:
        of_keys, of_values = self._head_matrices(weights)
        norm = weights.norm("kv_a_layernorm", self.latent_dim).floats()
        # The key has one scale in the cache, which would leave few bits to a latent with a small
        # norm. So this power of two is taken out of the norm, and put back elsewhere.
        _, exponent = math.frexp(float(np.median(np.abs(norm))) * 0.75)
        magnitude = math.ldexp(1.0, exponent)

        plain_queries, rotary_queries = self._queries(rows, weights)
        latent_queries = ops.HeadLinear(plain_queries, of_keys)
        queries = ops.Concat(ops.scaled(rotary_queries, 1 / magnitude), latent_queries, self.heads)
        keys = self._keys(rows, weights, from_floats(norm / magnitude))
        attended = ops.Attention(
            queries,
            keys,
            None,
            head_dim=keys.width,
            scale=self.scale * magnitude,
            rope=self.rope,
            latent_dim=self.latent_dim,
        )
        values = ops.scaled(ops.HeadLinear(attended, of_values), magnitude)
        output = weights.matrix("o_proj", rows.width, values.width, bias=self.has_bias)
        return Linear(values, output)

    def _queries(self, rows: Op, weights: Weights) -> tuple[Op, Op]:
        """Return the parts of all heads that do not turn, and those that do."""
        whole = "q_proj"
        if self.query_rank:
            narrow = weights.matrix("q_a_proj", self.query_rank, rows.width, bias=self.has_bias)
            norm = weights.norm("q_a_layernorm", self.query_rank)
            rows = RmsNorm(Linear(rows, narrow), norm, _EPSILON)
            whole = "q_b_proj"
        parts = parts_by_head(whole, self.heads, plain=self.plain_dim, rotary=self.rope.width)
        weights = weights.split(plain=parts["plain"], rotary=self._paired(parts["rotary"]))
        plain = weights.matrix("plain", self.heads * self.plain_dim, rows.width)
        rotary = weights.matrix("rotary", self.heads * self.rope.width, rows.width)
        return Linear(rows, plain), Linear(rows, rotary)

    def _keys(self, rows: Op, weights: Weights, norm: StoredTensor) -> Op:
        parts = parts_of("kv_a_proj_with_mqa", latent=self.latent_dim, rotary=self.rope.width)
        weights = weights.split(latent=parts["latent"], rotary=self._paired(parts["rotary"]))
        latent = weights.matrix("latent", self.latent_dim, rows.width, bias=self.has_bias)
        rotary = weights.matrix("rotary", self.rope.width, rows.width, bias=self.has_bias)
        return ops.Concat(Linear(rows, rotary), RmsNorm(Linear(rows, latent), norm, _EPSILON))

    def _paired(self, rotary: Part) -> Part:
        """Put the two dimensions that turn together half a rope apart, as our kernels want."""
        if not self.is_interleaved:
            return rotary
        pairs = np.arange(rotary.outputs)[rotary.rows].reshape(-1, self.rope.width // 2, 2)
        return replace(rotary, rows=pairs.transpose(0, 2, 1).ravel())

    def _head_matrices(self, weights: Weights) -> tuple[Matrix, Matrix]:
        """Return the stacks that take a query to the latent, and the latent to a value."""
        heads = range(self.heads)
        if weights.has("k_b_proj.weight"):
            # GGUF files have them ready. Some have the whole matrix too.
            weights.checkpoint.pass_over(f"{weights.prefix}kv_b_proj.weight")
            keys = weights.tensor("k_b_proj.weight", self.heads, self.latent_dim, self.plain_dim)
            values = weights.tensor("v_b_proj.weight", self.heads, self.value_dim, self.latent_dim)
            of_keys = [keys[head] for head in heads]
            of_values = [values[head] for head in heads]
        else:
            size = self.plain_dim + self.value_dim
            whole = weights.tensor("kv_b_proj.weight", self.heads * size, self.latent_dim)
            if weights.checkpoint.input_order(f"{weights.prefix}kv_b_proj.weight") is not None:
                raise UnsupportedModelError("a latent with reordered inputs is not supported")
            of_heads = [whole.rows(slice(head * size, (head + 1) * size)) for head in heads]
            of_keys = [own.rows(slice(0, self.plain_dim)).transposed() for own in of_heads]
            of_values = [own.rows(slice(self.plain_dim, size)) for own in of_heads]
        return _stack(weights, "k_b_proj", of_keys), _stack(weights, "v_b_proj", of_values)


def _stack(weights: Weights, name: str, tensors: list[StoredTensor]) -> Matrix:
    name = weights.prefix + name
    stack = (weights.quantiser.convert(name, tensor, Precision.HIGH) for tensor in tensors)
    return Matrix(name, tuple(stack))
