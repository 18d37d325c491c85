"""Gemma 4. Its vision tower is in `layers/gemma4_vision.py`.

Beyond Gemma 3 it may have an embedding for each layer, layers that attend to an earlier one's keys,
wider heads where there is no window, and experts beside the MLP.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.families.gemma3 import gemma_keys, gemma_settings
from backends.models.families.qwen3 import normed_attention
from backends.models.family import Family, GgufLayout, GgufSaving, VisionSupport, text_config
from backends.models.gguf_settings import expert_settings, head_dim
from backends.models.gguf_statements import expert_keys, rope_divisors
from backends.models.layers import (
    FULL,
    SLIDING,
    DecoderBuilder,
    GatedMlp,
    MixtureOfExperts,
    activation_of,
)
from backends.models.layers.blocks import ATTENTION_NORMS, MLP_NORMS, between_norms
from backends.models.layers.gemma4_vision import build_tower, longest_run
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op, RmsNorm
from backends.models.portable import inverse_root
from backends.models.weights import Part, Weights
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor, from_floats

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


class _Block:
    """Builds the blocks in order, and remembers the layers whose keys later ones share."""

    def __init__(self, config: Any, body: Weights, embedded: Op) -> None:
        self._config = config
        self._body = body
        self._embedded = embedded
        self._epsilon: float = config.rms_norm_eps
        self._first_sharing: int = config.num_hidden_layers - config.num_kv_shared_layers
        self._last_of_kind: dict[str, ops.Attention] = {}

    def __call__(self, index: int, rows: Op, weights: Weights) -> Op:
        attend = partial(self._attention, index, weights / "self_attn")
        rows += between_norms(attend, rows, weights, self._epsilon, ATTENTION_NORMS)
        transform = partial(self._mlp, index, weights, rows)
        rows += between_norms(transform, rows, weights, self._epsilon, MLP_NORMS)
        size = getattr(self._config, "hidden_size_per_layer_input", 0)
        if size:
            gate = Linear(rows, weights.matrix("per_layer_input_gate", size, rows.width))
            activation = activation_of(self._config.hidden_activation)
            gated = ops.Gate(gate, self._layer_embedding(index, size), activation)
            widened = Linear(gated, weights.matrix("per_layer_projection", rows.width, size))
            rows += self._norm(widened, weights, "post_per_layer_input_norm")
        if not weights.has("layer_scalar"):
            return rows
        return ops.scaled(rows, weights.tensor("layer_scalar", 1).floats().item())

    def _norm(self, rows: Op, weights: Weights, name: str) -> Op:
        return RmsNorm(rows, weights.norm(name, rows.width), self._epsilon)

    def _attention(self, index: int, weights: Weights, rows: Op) -> Op:
        config = self._config.per_layer_config[index]
        kind = self._config.layer_types[index]
        window = config.sliding_window if kind == SLIDING else None
        layer = normed_attention(config, weights, layer_type=kind, window=window, scale=1.0)
        # Layers without a window are causal within a picture too.
        layer = replace(layer, sees_whole_runs=kind == SLIDING)
        queries = layer.project(rows, weights, "q_proj", layer.heads)
        if index >= self._first_sharing:
            if kind not in self._last_of_kind:
                raise StartupError(f"layer {index} shares the keys of a {kind} layer, and has none")
            for spare in ("k_proj", "v_proj", "k_norm"):
                weights.has(f"{spare}.weight")  # Many checkpoints have them all the same.
            norm = weights.norm("q_norm", layer.head_dim)
            attended = ops.SharedAttention(queries, self._last_of_kind[kind], norm)
            return layer.output(attended, rows.width, weights)
        keys = layer.project(rows, weights, "k_proj")
        has_own_values = window or not config.attention_k_eq_v
        values = layer.project(rows, weights, "v_proj") if has_own_values else keys
        no_weight = from_floats(np.ones(layer.head_dim, np.float32))
        values = ops.HeadNorm(values, no_weight, self._epsilon)
        self._last_of_kind[kind] = layer.attend(queries, keys, values, weights)
        return layer.output(self._last_of_kind[kind], rows.width, weights)

    def _mlp(self, index: int, weights: Weights, rows: Op, normed: Op) -> Op:
        config = self._config
        activation = self._config.hidden_activation
        width = config.intermediate_size
        if config.use_double_wide_mlp and index >= self._first_sharing:
            width *= 2
        dense = GatedMlp(width, activation)(normed, weights / "mlp")
        if not getattr(config, "enable_moe_block", False):
            return dense
        experts = MixtureOfExperts(
            config.num_experts,
            config.top_k_experts,
            config.moe_intermediate_size,
            activation,
            renormalise=True,
        )
        router = weights.renamed(gate="proj") / "router"
        scale = from_floats(router.tensor("scale", rows.width).floats() * inverse_root(rows.width))
        scores = experts.scores(RmsNorm(rows, scale, self._epsilon), router)
        expert_scales = router.tensor("per_expert_scale", experts.count)
        expert_input = self._norm(rows, weights, "pre_feedforward_layernorm_2")
        mixed = experts.mix(expert_input, scores, weights, expert_scales)
        dense = self._norm(dense, weights, "post_feedforward_layernorm_1")
        return dense + self._norm(mixed, weights, "post_feedforward_layernorm_2")

    def _layer_embedding(self, index: int, size: int) -> Op:
        """Return one layer's own embedding. Its two matrices are stored for all layers together."""
        body = self._body
        width = self._embedded.width
        all_layers = self._config.num_hidden_layers * size
        own = range(index * size, (index + 1) * size)
        part_name = f"layer_{index}"

        stored = body.tensor("embed_tokens_per_layer.weight", self._config.vocab_size, all_layers)
        if size % KERNEL_FORMATS[stored.format].block_values:
            raise StartupError(
                f"a layer's embedding of {size} splits the blocks of {stored.format}"
            )
        columns = body.quantiser.convert(
            f"{body.prefix}embed_tokens_per_layer.weight", stored.columns(own), Precision.HIGH
        )
        table = Matrix(f"{body.prefix}embed_tokens_per_layer[{part_name}]", (columns,))

        part = Part("per_layer_model_projection", all_layers, slice(own.start, own.stop))
        projection = body.split(**{part_name: part}).matrix(part_name, size, width)
        projected = ops.Scale(Linear(self._embedded, projection), inverse_root(width))
        normed = self._norm(projected, body, "per_layer_projection_norm")
        looked_up = ops.Scale(ops.Embed(table), math.sqrt(size))
        return ops.Scale(normed + looked_up, math.sqrt(0.5))


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    if text.use_bidirectional_attention == "all":
        raise UnsupportedModelError("bidirectional attention is not supported")
    builder = DecoderBuilder(text, weights)
    embedded = builder.embed(math.sqrt(text.hidden_size))
    block = _Block(text, builder.body, embedded)
    blocks = [partial(block, index) for index in range(text.num_hidden_layers)]
    rows = builder.apply_blocks(embedded, blocks)
    return builder.finish(rows, text.rms_norm_eps, cap=text.final_logit_softcapping)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    settings = gemma_settings(keys)
    sliding_dim = keys.size("attention.key_length_swa", largest=4096)
    if keys.size("rope.dimension_count_swa", sliding_dim) != sliding_dim:
        raise StartupError(f"{keys.file.path} rotates part of each head, which is not supported")
    kv_heads = keys.sizes("attention.head_count_kv")
    full_layers = [index for index, kind in enumerate(settings["layer_types"]) if kind != SLIDING]
    widths = keys.sizes("feed_forward_length")
    has_experts = bool(keys.optional("expert_count", int))
    if has_experts:
        settings |= expert_settings(keys) | {"top_k_experts": keys.size("expert_used_count")}
    per_layer_config = {
        index: {"head_dim": head_dim(keys), "num_key_value_heads": kv_heads[index]}
        for index in full_layers
    }
    keys_are_values = False
    if full_layers:
        keys_are_values = f"blk.{full_layers[0]}.attn_v.weight" not in keys.file.tensors
    return settings | {
        "head_dim": sliding_dim,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": per_layer_config,
        "attention_k_eq_v": keys_are_values,
        "num_kv_shared_layers": keys.optional("attention.shared_kv_layers", int) or 0,
        "hidden_size_per_layer_input": keys.optional("embedding_length_per_layer_input", int) or 0,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": has_experts,
    }


def _layer_of_kind(config: Any, kind: str) -> Any:
    return config.per_layer_config[config.layer_types.index(kind)]


def _gguf_keys(config: Any) -> dict[str, Any]:
    layers = range(config.num_hidden_layers)
    first_sharing = len(layers) - config.num_kv_shared_layers
    is_wide = [config.use_double_wide_mlp and index >= first_sharing for index in layers]
    kv_heads = [config.per_layer_config[index].num_key_value_heads for index in layers]
    keys = gemma_keys(config, _layer_of_kind(config, FULL)) | {
        "attention.head_count_kv": kv_heads,
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "feed_forward_length": [config.intermediate_size * (2 if wide else 1) for wide in is_wide],
    }
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys[f"{name}_swa"] = _layer_of_kind(config, SLIDING).head_dim
    if getattr(config, "enable_moe_block", False):
        keys |= expert_keys(config, config.top_k_experts)
    return keys


def _rope_divisors(config: Any) -> dict[str, StoredTensor]:
    return rope_divisors(config.rope_parameters[FULL], _layer_of_kind(config, FULL).head_dim)


_RENAMED = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
}
_SAVING = GgufSaving(_gguf_keys, more_tensors=_rope_divisors)
_GGUF = GgufLayout("gemma4", _gguf_settings, renamed=_RENAMED, suffix="_text", saving=_SAVING)
_VISION = VisionSupport(
    build_tower, "gemma4:Gemma4Processor", is_optional=True, longest_run=longest_run
)
FAMILY = Family(build, _GGUF, _VISION)
