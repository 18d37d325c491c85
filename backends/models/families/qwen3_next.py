"""Qwen3-Next: Qwen3.5's mixture of experts, with the delta rule's matrices stored together."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.contract.errors import UnsupportedModelError
from backends.models.decoder import Decoder, DraftHead
from backends.models.families import qwen3_5, qwen3_5_moe
from backends.models.family import Family
from backends.models.layers import Layer
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def _mixture(config: Any) -> Layer:
    if config.mlp_only_layers or config.decoder_sparse_step != 1:
        raise UnsupportedModelError("Qwen3-Next with dense layers is not supported")
    return qwen3_5_moe.mixture(config, renormalise=config.norm_topk_prob)


def build(config: Any, weights: Weights) -> Decoder:
    return qwen3_5.hybrid(config, weights, _mixture(config))


def build_draft_head(config: Any, weights: Weights) -> DraftHead | None:
    return qwen3_5.draft_head(config, weights, _mixture(config))


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    return qwen3_5_moe.gguf_settings(keys) | {"tiled_value_heads": False}


_GGUF = replace(
    qwen3_5.GGUF, architecture="qwen3next", settings=_gguf_settings, suffix="", saving=None
)
FAMILY = Family(build, _GGUF, build_draft_head=build_draft_head)
