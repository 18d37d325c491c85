"""Gemma 4's text. Beyond Gemma 3 it may have an embedding for each layer, layers that attend to
an earlier one's keys, wider heads where there is no window, and experts beside the MLP."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.families.gemma3 import (
    ATTENTION_NORMS,
    MLP_NORMS,
    between_norms,
    gemma_settings,
)
from backends.models.families.qwen3 import normed_attention
from backends.models.family import Family, GgufLayout, text_config
from backends.models.gguf_settings import expert_settings, head_dim
from backends.models.layers import SLIDING, Ends, GatedMlp, MixtureOfExperts, activation_of
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Norm, Op
from backends.models.portable import inverse_root
from backends.models.weights import Part, Weights
from backends.weights.quantising import Precision
from backends.weights.tensors import KERNEL_FORMATS, from_floats

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


class _Block:
    def __init__(self, config: Any, body: Weights, embedded: Op) -> None:
        self._config, self._body, self._embedded = config, body, embedded
        self._epsilon: float = config.rms_norm_eps
        self._first_sharing: int = config.num_hidden_layers - config.num_kv_shared_layers
        self._last_of_kind: dict[str, ops.Attention] = {}

    def __call__(self, index: int, rows: Op, weights: Weights) -> Op:
        attend = partial(self._attention, index, weights / "self_attn")
        rows += between_norms(attend, rows, weights, self._epsilon, ATTENTION_NORMS)
        transform = partial(self._mlp, index, weights, rows)
        rows += between_norms(transform, rows, weights, self._epsilon, MLP_NORMS)
        if size := getattr(self._config, "hidden_size_per_layer_input", 0):
            gate = Linear(rows, weights.matrix("per_layer_input_gate", size, rows.width))
            activation = activation_of(self._config.hidden_activation)
            gated = ops.Gate(gate, self._own_embedding(index, size), activation)
            widened = Linear(gated, weights.matrix("per_layer_projection", rows.width, size))
            rows += self._norm(widened, weights, "post_per_layer_input_norm")
        if not weights.has("layer_scalar"):
            return rows
        return ops.scaled(rows, weights.tensor("layer_scalar", 1).floats().item())

    def _norm(self, rows: Op, weights: Weights, name: str) -> Op:
        return Norm(rows, weights.norm(name, rows.width), self._epsilon)

    def _attention(self, index: int, weights: Weights, rows: Op) -> Op:
        config, kind = self._config.per_layer_config[index], self._config.layer_types[index]
        window = config.sliding_window if kind == SLIDING else None
        layer = normed_attention(config, weights, layer_type=kind, window=window, scale=1.0)
        queries = layer.project(rows, weights, "q_proj", layer.heads)
        if index >= self._first_sharing:
            if kind not in self._last_of_kind:
                raise StartupError(f"layer {index} shares the keys of a {kind} layer, and has none")
            for spare in ("k_proj", "v_proj", "k_norm"):
                weights.has(f"{spare}.weight")  # Many checkpoints have them all the same.
            norm = weights.norm("q_norm", layer.head_dim)
            seen = ops.SharedAttention(queries, self._last_of_kind[kind], norm)
            return layer.output(seen, rows.width, weights)
        values = keys = layer.project(rows, weights, "k_proj")
        if window or not config.attention_k_eq_v:
            values = layer.project(rows, weights, "v_proj")
        values = ops.HeadNorm(values, from_floats(np.ones(layer.head_dim, "f")), self._epsilon)
        self._last_of_kind[kind] = layer.attend(queries, keys, values, weights)
        return layer.output(self._last_of_kind[kind], rows.width, weights)

    def _mlp(self, index: int, weights: Weights, rows: Op, normed: Op) -> Op:
        config, activation = self._config, self._config.hidden_activation
        doubled = config.use_double_wide_mlp and index >= self._first_sharing
        mlp = GatedMlp(config.intermediate_size * (1 + doubled), activation)
        dense = mlp(normed, weights / "mlp")
        if not getattr(config, "enable_moe_block", False):
            return dense
        experts = MixtureOfExperts(
            config.num_experts, config.top_k_experts, config.moe_intermediate_size, activation, True
        )
        router = weights.renamed(gate="proj") / "router"
        scale = from_floats(router.tensor("scale", rows.width).floats() * inverse_root(rows.width))
        scores = experts.scores(Norm(rows, scale, self._epsilon), router)
        shares = router.tensor("per_expert_scale", experts.count)
        own_input = self._norm(rows, weights, "pre_feedforward_layernorm_2")
        mixed = experts.mix(own_input, scores, weights, shares)
        dense = self._norm(dense, weights, "post_feedforward_layernorm_1")
        return dense + self._norm(mixed, weights, "post_feedforward_layernorm_2")

    def _own_embedding(self, index: int, size: int) -> Op:
        """Both matrices are stored for all layers together."""
        config, body, width = self._config, self._body, self._embedded.width
        whole, own = config.num_hidden_layers * size, range(index * size, (index + 1) * size)
        table = body.tensor("embed_tokens_per_layer.weight", config.vocab_size, whole)
        if size % KERNEL_FORMATS[table.format][0]:
            raise StartupError(f"a layer's embedding of {size} splits the blocks of {table.format}")
        columns = body.quantiser.convert(
            "embed_tokens_per_layer", table.columns(own), Precision.EIGHT_BITS
        )
        layer = f"layer_{index}"
        part = Part("per_layer_model_projection", whole, slice(own.start, own.stop))
        projected = Linear(self._embedded, body.split(**{layer: part}).matrix(layer, size, width))
        normed = self._norm(
            ops.Scale(projected, inverse_root(width)), body, "per_layer_projection_norm"
        )
        return ops.Scale(
            normed
            + ops.Scale(
                ops.Embed(Matrix(f"{body.prefix}embed_tokens_per_layer[{layer}]", (columns,))),
                math.sqrt(size),
            ),
            math.sqrt(0.5),
        )


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    if text.use_bidirectional_attention == "all":
        raise UnsupportedModelError("bidirectional attention is not supported")
    ends = Ends(text, weights)
    block = _Block(text, ends.body, embedded := ends.embed(math.sqrt(text.hidden_size)))
    rows = ends.through(embedded, (partial(block, at) for at in range(text.num_hidden_layers)))
    return ends.decoder(rows, text.rms_norm_eps, cap=text.final_logit_softcapping)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings, near_dim = gemma_settings(keys), keys.size("attention.key_length_swa", largest=4096)
    if keys.size("rope.dimension_count_swa", near_dim) != near_dim:
        raise StartupError(f"{keys.file.path} rotates part of each head, which is not supported")
    kinds, kv_heads = settings["layer_types"], keys.sizes("attention.head_count_kv")
    far = [index for index, kind in enumerate(kinds) if kind != SLIDING]
    widths = keys.sizes("feed_forward_length")
    if has_experts := bool(keys.optional("expert_count", int)):
        settings |= expert_settings(keys) | {"top_k_experts": keys.size("expert_used_count")}
    return settings | {
        "head_dim": near_dim,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            at: {"head_dim": head_dim(keys), "num_key_value_heads": kv_heads[at]} for at in far
        },
        "attention_k_eq_v": bool(far) and f"blk.{far[0]}.attn_v.weight" not in keys.file.tensors,
        "num_kv_shared_layers": keys.optional("attention.shared_kv_layers", int) or 0,
        "hidden_size_per_layer_input": keys.optional("embedding_length_per_layer_input", int) or 0,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": has_experts,
    }


_RENAMED = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
}
FAMILY = Family(build, GgufLayout("gemma4", _gguf_settings, renamed=_RENAMED, suffix="_text"))
