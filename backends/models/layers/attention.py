"""Attention with its projections."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.matrix import Heads
from backends.models.ops import Linear, Op, SumOverRanks
from backends.models.portable import inverse_root
from backends.models.rope import Rope, head_size, read_rope
from backends.models.weights import Weights
from backends.weights.quantising import Precision

SLIDING = "sliding_attention"
FULL = "full_attention"


@dataclass(frozen=True)
class SelfAttention:
    """Attention with its projections, grouped KV heads and any rope, norms or sinks."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    # Queries and keys are normed if this is set.
    norm_epsilon: float | None = None
    scale: float | None = None
    growth: ops.QueryGrowth | None = None
    sinks: bool = False
    cap: float | None = None
    causal: bool = True
    sees_whole_runs: bool = False
    # If not, each tensor-parallel rank computes all heads.
    is_split: bool = True

    @staticmethod
    def of(
        config: Any,
        weights: Weights,
        *,
        layer_type: str | None = None,
        partial_rope: bool = False,
        rotates: bool = True,
        **settings: Any,
    ) -> SelfAttention:
        """Read the sizes and the rope from a config, which may have one for each `layer_type`."""
        heads = config.num_attention_heads
        head_dim = head_size(config)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        if heads % kv_heads or head_dim % 2 or not head_dim:
            sizes = f"{heads} heads of size {head_dim} with {kv_heads} KV heads"
            raise StartupError(f"{sizes} is not a valid attention")
        if not rotates:
            return SelfAttention(heads, kv_heads, head_dim, None, **settings)
        divisors = None if layer_type == SLIDING else weights.checkpoint.rope_divisors()
        rope = read_rope(
            config, head_dim, divisors, layer_type=layer_type, may_be_partial=partial_rope
        )
        return SelfAttention(heads, kv_heads, head_dim, rope, **settings)

    def __call__(self, rows: Op, weights: Weights) -> Op:
        return self.output(self.attend_to_rows(rows, weights), rows.width, weights)

    def attend_to_rows(self, rows: Op, weights: Weights, picks: ops.PickRuns | None = None) -> Op:
        """Return the heads' results, before the output projection."""
        queries = self.project(rows, weights, "q_proj", self.heads)
        keys = self.project(rows, weights, "k_proj")
        values = self.project(rows, weights, "v_proj")
        return self.attend(queries, keys, values, weights, picks)

    def project(self, rows: Op, weights: Weights, name: str, heads: int | None = None) -> Op:
        """Return a projection to a number of heads, by default the KV heads."""
        width = (heads or self.kv_heads) * self.head_dim
        matrix = weights.matrix(name, width, rows.width, bias=self.qkv_bias, outputs_by=self._axis)
        return Linear(rows, matrix)

    def head_values(self, rows: Op, weights: Weights, name: str) -> Op:
        """Return a projection to one value for each head."""
        shape = self.heads, rows.width
        matrix = weights.matrix(name, *shape, outputs_by=self._axis, least=Precision.AS_STORED)
        return Linear(rows, matrix)

    def attend(
        self, queries: Op, keys: Op, values: Op, weights: Weights, picks: ops.PickRuns | None = None
    ) -> ops.Attention:
        norms = None
        if self.norm_epsilon is not None:
            query_norm = weights.norm("q_norm", self.head_dim)
            key_norm = weights.norm("k_norm", self.head_dim)
            norms = ops.HeadNorms(query_norm, key_norm, self.norm_epsilon)
        sinks = ops.Sinks(weights.tensor("sinks", self.heads), self._axis) if self.sinks else None
        return ops.Attention(
            queries,
            keys,
            values,
            head_dim=self.head_dim,
            scale=inverse_root(self.head_dim) if self.scale is None else self.scale,
            rope=self.rope,
            window=self.window,
            norms=norms,
            sinks=sinks,
            growth=self.growth,
            causal=self.causal,
            cap=self.cap,
            picks=picks,
            sees_whole_runs=self.sees_whole_runs,
        )

    def output(self, attended: Op, width: int, weights: Weights) -> Op:
        matrix = weights.matrix(
            "o_proj", width, attended.width, bias=self.output_bias, inputs_by=self._axis
        )
        projected = Linear(attended, matrix)
        return SumOverRanks(projected) if self.is_split else projected

    @property
    def _axis(self) -> Heads | None:
        return Heads(self.heads, self.kv_heads) if self.is_split else None


def layer_windows(config: Any, window: int | None = None) -> list[int | None]:
    """Return each layer's sliding window. Without `layer_types`, all have `window`."""
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window] * int(config.num_hidden_layers)
    return [config.sliding_window if kind == SLIDING else None for kind in kinds]
