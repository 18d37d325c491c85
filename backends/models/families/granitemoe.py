"""Granite with a mixture of experts in place of each MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.families import granite
from backends.models.families.llama import permute, unpermute
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.gguf_settings import expert_settings
from backends.models.layers import Layer, MixtureOfExperts
from backends.models.ops import Op
from backends.models.weights import Weights
from backends.weights.checkpoint import Checkpoint
from backends.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def _find_expert(
    checkpoint: Checkpoint, experts: str, index: int, name: str
) -> StoredTensor | None:
    """Find an expert's matrix. As published, its gate lies above its up projection."""
    mixture = experts.removesuffix(".experts")
    if name == "down_proj.weight":
        down = checkpoint.get(f"{mixture}.output_linear.weight", index)
        return down or checkpoint.expert(experts, index, name)
    fused = checkpoint.get(f"{mixture}.input_linear.weight", index)
    if fused is None:
        return checkpoint.expert(experts, index, name)
    half = fused.shape[0] // 2
    return fused.rows(slice(0, half) if name == "gate_proj.weight" else slice(half, None))


def experts_of(config: Any) -> Layer:
    """Return the mixture. It takes the weights of a whole block."""
    mixture = MixtureOfExperts(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        config.hidden_act,
        renormalise=True,
    )

    def layer(rows: Op, weights: Weights) -> Op:
        weights = replace(weights / "block_sparse_moe", find_expert=_find_expert)
        router = "router.layer" if weights.has("router.layer.weight") else "router"
        return mixture(rows, weights.renamed(gate=router))

    return layer


def build(config: Any, weights: Weights) -> Decoder:
    block = granite.block_of(config, granite.attention_of(config, weights), experts_of(config))
    return granite.decoder_of(config, weights.renamed(mlp=""), [block] * config.num_hidden_layers)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    return granite.gguf_settings(keys) | expert_settings(keys, "num_local_experts")


def _gguf_keys(config: Any) -> dict[str, Any]:
    counts = {
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
    }
    return granite.gguf_keys(config) | counts


GGUF_NAMES = {
    f"block_sparse_moe.experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")
} | {"block_sparse_moe.router": "ffn_gate_inp"}
_SAVING = GgufSaving(_gguf_keys, permute)
_GGUF = GgufLayout("granitemoe", _gguf_settings, unpermute, GGUF_NAMES, saving=_SAVING)
FAMILY = Family(build, _GGUF)
