"""Layers that families share, under the tensor names that are usual in transformers.

A layer is its settings. Called with rows and its own weights, it returns its ops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.matrix import Channels, Heads
from backends.models.ops import Linear, Norm, Op, SumOverRanks
from backends.models.rope import Rope, context_length, read_rope
from backends.models.weights import Weights
from backends.weights.quantising import Precision

Layer = Callable[[Op, Weights], Op]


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

    @staticmethod
    def of(config: Any, weights: Weights, **settings: Any) -> SelfAttention:
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = config.num_key_value_heads or heads
        if heads % kv_heads or head_dim % 2 or not head_dim:
            sizes = f"{heads} heads of size {head_dim} with {kv_heads} KV heads"
            raise StartupError(f"{sizes} is not a valid attention")
        rope = read_rope(config, head_dim, weights.checkpoint.rope_divisors())
        return SelfAttention(heads, kv_heads, head_dim, rope, **settings)

    def __call__(self, rows: Op, weights: Weights) -> Op:
        size, axis = self.head_dim, Heads(self.heads, self.kv_heads)

        def project(name: str, heads: int) -> Op:
            shape = heads * size, rows.width
            return Linear(rows, weights.matrix(name, *shape, bias=self.qkv_bias, outputs_by=axis))

        queries = project("q_proj", self.heads)
        keys, values = project("k_proj", self.kv_heads), project("v_proj", self.kv_heads)
        norms = None
        if self.norm_epsilon is not None:
            query, key = weights.vector("q_norm", size), weights.vector("k_norm", size)
            norms = ops.HeadNorms(query, key, self.norm_epsilon)
        seen = ops.Attention(queries, keys, values, size, size**-0.5, self.rope, self.window, norms)
        output = weights.matrix(
            "o_proj", rows.width, seen.width, bias=self.output_bias, inputs_by=axis
        )
        return SumOverRanks(Linear(seen, output))


def layer_windows(config: Any) -> list[int | None]:
    sliding = (kind == "sliding_attention" for kind in config.layer_types)
    return [config.sliding_window if each else None for each in sliding]


def _require_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise UnsupportedModelError(f"the activation {activation!r} is not SiLU")


@dataclass(frozen=True)
class GatedMlp:
    width: int
    activation: str
    bias: bool = False

    def __post_init__(self) -> None:
        _require_silu(self.activation)

    def __call__(self, rows: Op, weights: Weights) -> Op:
        axis, shape = Channels("mlp", self.width), (self.width, rows.width)
        gate, up = (
            Linear(rows, weights.matrix(name, *shape, bias=self.bias, outputs_by=axis))
            for name in ("gate_proj", "up_proj")
        )
        down = weights.matrix("down_proj", rows.width, self.width, bias=self.bias, inputs_by=axis)
        return SumOverRanks(Linear(ops.Gate(gate, up), down))


@dataclass(frozen=True)
class MixtureOfExperts:
    count: int
    per_token: int
    width: int
    activation: str
    renormalise: bool

    def __post_init__(self) -> None:
        _require_silu(self.activation)
        if not 0 < self.per_token <= self.count:
            message = f"{self.per_token} experts a token cannot be chosen from {self.count}"
            raise StartupError(message)

    def __call__(self, rows: Op, weights: Weights) -> Op:
        # A router is tiny, and its small errors would swap whole experts.
        router = weights.matrix("gate", self.count, rows.width, least=Precision.AS_STORED)
        copies = ops.Dispatch(rows, Linear(rows, router), self.per_token, self.renormalise)
        axis, experts = Channels("experts", self.width), (weights / "experts").experts
        gate, up = (
            Linear(copies, experts(name, self.count, self.width, rows.width, outputs_by=axis))
            for name in ("gate_proj", "up_proj")
        )
        down = experts("down_proj", self.count, rows.width, self.width, inputs_by=axis)
        return SumOverRanks(ops.Combine(Linear(ops.Gate(gate, up), down), copies))


@dataclass(frozen=True)
class PreNormBlock:
    """Attention and then an MLP. Each reads normed rows, and adds to the rows."""

    attention: Layer
    mlp: Layer
    epsilon: float

    def __call__(self, rows: Op, weights: Weights) -> Op:
        for layer, name, norm in (
            (self.attention, "self_attn", "input_layernorm"),
            (self.mlp, "mlp", "post_attention_layernorm"),
        ):
            normed = Norm(rows, weights.vector(norm, rows.width), self.epsilon)
            rows = rows + layer(normed, weights / name)
        return rows


def language_model(config: Any, weights: Weights, blocks: Iterable[Layer]) -> Decoder:
    """The embedding, the blocks in order, a norm and the head."""
    body, shape = weights / weights.body, (config.vocab_size, config.hidden_size)
    # The vocabulary's matrices lose the most from four bits.
    head = table = body.matrix("embed_tokens", *shape, least=Precision.EIGHT_BITS)
    rows: Op = ops.ApplyFeatures(ops.Embed(table), 0)
    for index, block in enumerate(blocks):
        rows = block(rows, body / f"layers.{index}")
    if not config.tie_word_embeddings:
        head = weights.matrix("lm_head", *shape, least=Precision.EIGHT_BITS)
    normed = Norm(ops.Select(rows), body.vector("norm", rows.width), config.rms_norm_eps)
    return Decoder(Linear(normed, head), context_length(config))
