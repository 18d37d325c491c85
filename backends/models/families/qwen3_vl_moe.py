"""Qwen3-VL with a mixture of experts."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from backends.models.decoder import Decoder
from backends.models.families import qwen3_moe, qwen3_vl
from backends.models.family import Family, GgufLayout, GgufSaving, text_config
from backends.models.gguf_statements import expert_keys
from backends.models.weights import Weights
from backends.weights.checkpoint import Checkpoint
from backends.weights.tensors import StoredTensor


def _find_expert(
    config: Any, checkpoint: Checkpoint, experts: str, index: int, name: str
) -> StoredTensor | None:
    """Find an expert's matrix. As published, the stacks have [input, output] for each."""
    width = config.moe_intermediate_size
    fused = checkpoint.get(f"{experts}.gate_up_proj", index)
    down = checkpoint.get(f"{experts}.down_proj", index)
    # One of the two may be square, and then only the other shows how they lie.
    if not (fused and down and (fused.shape[1], down.shape[0]) == (2 * width, width)):
        return checkpoint.expert(experts, index, name)
    if name == "down_proj.weight":
        return down.transposed()
    first = 0 if name == "gate_proj.weight" else width
    return fused.transposed().rows(slice(first, first + width))


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    weights = replace(weights, find_expert=partial(_find_expert, text))
    blocks = qwen3_moe.blocks_of(text, weights, renormalise=True)
    return qwen3_vl.with_deepstack(config, weights, blocks)


def _gguf_keys(config: Any) -> dict[str, Any]:
    return qwen3_vl.gguf_keys(config) | expert_keys(config, config.num_experts_per_tok)


_SAVING = GgufSaving(_gguf_keys)
_GGUF = GgufLayout("qwen3vlmoe", qwen3_moe.gguf_settings, suffix="_text", saving=_SAVING)
FAMILY = Family(build, _GGUF, qwen3_vl.VISION)
