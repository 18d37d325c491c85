"""Qwen3.5 with a mixture of experts, and one more expert that every token uses."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.models import ops
from backends.models.decoder import Decoder, DraftHead
from backends.models.families import qwen3_5
from backends.models.family import GgufSaving, text_config
from backends.models.gguf_settings import expert_settings
from backends.models.gguf_statements import expert_keys
from backends.models.layers import GatedMlp, Layer, MixtureOfExperts
from backends.models.ops import Linear, Op
from backends.models.weights import Weights
from backends.weights.quantising import Precision

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def mixture(text: Any, *, renormalise: bool = True) -> Layer:
    shared = GatedMlp(text.shared_expert_intermediate_size, text.hidden_act)
    routed = MixtureOfExperts(
        text.num_experts,
        text.num_experts_per_tok,
        text.moe_intermediate_size,
        text.hidden_act,
        renormalise,
    )

    def mlp(rows: Op, weights: Weights) -> Op:
        gate = weights.matrix("shared_expert_gate", 1, rows.width, least=Precision.AS_STORED)
        gate_logit = Linear(rows, gate)
        gated = ops.RowGate(shared(rows, weights / "shared_expert"), gate_logit)
        return gated + routed(rows, weights)

    return mlp


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    return qwen3_5.hybrid(text, weights, mixture(text))


def build_draft_head(config: Any, weights: Weights) -> DraftHead | None:
    text = text_config(config)
    return qwen3_5.draft_head(text, weights, mixture(text))


def gguf_settings(keys: Keys) -> dict[str, Any]:
    shared = {"shared_expert_intermediate_size": keys.size("expert_shared_feed_forward_length")}
    return qwen3_5.gguf_settings(keys) | expert_settings(keys) | shared


def _gguf_keys(config: Any) -> dict[str, Any]:
    shared = {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
    return qwen3_5.gguf_keys(config) | expert_keys(config, config.num_experts_per_tok) | shared


_SAVING = GgufSaving(_gguf_keys, qwen3_5.store)
GGUF = replace(qwen3_5.GGUF, architecture="qwen35moe", settings=gguf_settings, saving=_SAVING)
FAMILY = replace(qwen3_5.FAMILY, build=build, gguf=GGUF, build_draft_head=build_draft_head)
