"""Attention with its projections."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.matrix import Heads
from backends.models.ops import Linear, Op, SumOverRanks
from backends.models.portable import inverse_root
from backends.models.rope import Rope, read_rope
from backends.models.weights import Weights

SLIDING = "sliding_attention"


@dataclass(frozen=True)
class SelfAttention:
    """Causal attention with its projections, grouped KV heads and any rope, norms or sinks."""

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

    @staticmethod
    def of(
        config: Any,
        weights: Weights,
        *,
        layer_type: str | None = None,
        partial_rope: bool = False,
        **settings: Any,
    ) -> SelfAttention:
        """Read the sizes and the rope from a config, which may have one for each `layer_type`."""
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = config.num_key_value_heads or heads
        if heads % kv_heads or head_dim % 2 or not head_dim:
            sizes = f"{heads} heads of size {head_dim} with {kv_heads} KV heads"
            raise StartupError(f"{sizes} is not a valid attention")
        divisors = None if layer_type == SLIDING else weights.checkpoint.rope_divisors()
        rope = read_rope(
            config, head_dim, divisors, layer_type=layer_type, may_be_partial=partial_rope
        )
        return SelfAttention(heads, kv_heads, head_dim, rope, **settings)

    def __call__(self, rows: Op, weights: Weights) -> Op:
        return self.output(self.attend_to_rows(rows, weights), rows.width, weights)

    def attend_to_rows(self, rows: Op, weights: Weights) -> Op:
        """Return the heads' results, before the output projection."""
        queries = self.project(rows, weights, "q_proj", self.heads)
        keys = self.project(rows, weights, "k_proj")
        values = self.project(rows, weights, "v_proj")
        return self.attend(queries, keys, values, weights)

    def project(self, rows: Op, weights: Weights, name: str, heads: int | None = None) -> Op:
        """Return a projection to a number of heads, by default the KV heads."""
        width = (heads or self.kv_heads) * self.head_dim
        matrix = weights.matrix(name, width, rows.width, bias=self.qkv_bias, outputs_by=self._axis)
        return Linear(rows, matrix)

    def attend(self, queries: Op, keys: Op, values: Op, weights: Weights) -> ops.Attention:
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
        )

    def output(self, attended: Op, width: int, weights: Weights) -> Op:
        matrix = weights.matrix(
            "o_proj", width, attended.width, bias=self.output_bias, inputs_by=self._axis
        )
        return SumOverRanks(Linear(attended, matrix))

    @property
    def _axis(self) -> Heads:
        return Heads(self.heads, self.kv_heads)


def layer_windows(config: Any, window: int | None = None) -> list[int | None]:
    """Return each layer's sliding window. Without `layer_types`, all have `window`."""
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return [window] * int(config.num_hidden_layers)
    return [config.sliding_window if kind == SLIDING else None for kind in kinds]
