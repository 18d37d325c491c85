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
        """With `layer_type`, the config has a rope for each type of layer."""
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
        return self.output(self.seen(rows, weights), rows.width, weights)

    def seen(self, rows: Op, weights: Weights) -> Op:
        queries = self.project(rows, weights, "q_proj", self.heads)
        keys, values = (self.project(rows, weights, name) for name in ("k_proj", "v_proj"))
        return self.attend(queries, keys, values, weights)

    def project(self, rows: Op, weights: Weights, name: str, heads: int | None = None) -> Op:
        shape = (heads or self.kv_heads) * self.head_dim, rows.width
        return Linear(rows, weights.matrix(name, *shape, bias=self.qkv_bias, outputs_by=self._axis))

    def attend(self, queries: Op, keys: Op, values: Op, weights: Weights) -> ops.Attention:
        size, norms = self.head_dim, None
        if self.norm_epsilon is not None:
            query, key = weights.norm("q_norm", size), weights.norm("k_norm", size)
            norms = ops.HeadNorms(query, key, self.norm_epsilon)
        sinks = ops.Sinks(weights.tensor("sinks", self.heads), self._axis) if self.sinks else None
        scale = inverse_root(size) if self.scale is None else self.scale
        return ops.Attention(
            queries, keys, values, size, scale, self.rope, self.window, norms, sinks, self.growth
        )

    def output(self, seen: Op, width: int, weights: Weights) -> Op:
        matrix = weights.matrix(
            "o_proj", width, seen.width, bias=self.output_bias, inputs_by=self._axis
        )
        return SumOverRanks(Linear(seen, matrix))

    @property
    def _axis(self) -> Heads:
        return Heads(self.heads, self.kv_heads)


def layer_windows(config: Any, window: int | None = None) -> list[int | None]:
    """`window` is that of all layers, where the config does not list their types."""
    if not (kinds := getattr(config, "layer_types", None)):
        return [window] * int(config.num_hidden_layers)
    return [config.sliding_window if kind == SLIDING else None for kind in kinds]
