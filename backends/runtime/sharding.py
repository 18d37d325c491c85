"""Cuts a model into one smaller model for each rank, whose layers' outputs add up to the whole."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from backends.contract.errors import StartupError
from backends.models.config import DecoderConfig
from backends.weights.tensors import KERNEL_FORMATS, Checkpoint, StoredTensor, from_floats

_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_INPUTS = ("o_proj", "down_proj")


def shard(
    config: DecoderConfig, checkpoint: Checkpoint, rank: int, size: int
) -> tuple[DecoderConfig, Checkpoint]:
    """Reads no weights. Raises `StartupError` if the model cannot be cut `size` ways."""
    if config.kv_heads % size:
        fitting = [str(n) for n in range(1, config.kv_heads + 1) if config.kv_heads % n == 0]
        raise StartupError(
            f"tensor_parallel_size {size} does not divide the model's {config.heads} attention "
            f"heads and {config.kv_heads} KV heads; choose from {', '.join(fitting)}"
        )
    heads, kv_heads = config.heads // size, config.kv_heads // size
    kinds = {name: _kind(name) for name in checkpoint}

    def block(kind: str) -> int:
        """The values that the formats of one kind of matrix keep together."""
        names = (name for name, found in kinds.items() if found == (kind, "inputs"))
        formats = {checkpoint[name].format for name in names if name.endswith(".weight")}
        return math.lcm(*(KERNEL_FORMATS[each][0] for each in formats))

    if (width := heads * config.head_dim) % block("heads"):
        raise StartupError(
            f"tensor_parallel_size {size} gives each rank {width} values of attention output, "
            f"which splits the weights' blocks of {block('heads')}"
        )
    shares = {
        "heads": _share(config.heads * config.head_dim, width, rank, size),
        "kv_heads": _share(config.kv_heads * config.head_dim, config.head_dim, rank, size),
    }
    # Only the first rank computes logits, so the others need no output matrix of their own.
    tied = config.tied_embeddings or rank > 0
    own = replace(config, heads=heads, kv_heads=kv_heads, tied_embeddings=tied)
    if ("mlp", "inputs") in kinds.values():
        shares["mlp"] = _share(config.mlp_width, block("mlp"), rank, size)
        own = replace(own, mlp_width=len(shares["mlp"]))
    if config.experts:
        shares["experts"] = _share(config.experts.width, block("experts"), rank, size)
        own = replace(own, experts=replace(config.experts, width=len(shares["experts"])))
    cut = {
        name: _cut(checkpoint[name], shares[found[0]], found[1], rank)
        for name, found in kinds.items()
        if found and found[0] in shares
    }
    return own, checkpoint | cut


def _kind(name: str) -> tuple[str, str] | None:
    """What a tensor is shared out by, and along which of its sides."""
    parts = name.split(".")
    if not name.startswith("model.layers.") or parts[-2] not in (*_BY_OUTPUTS, *_BY_INPUTS):
        return None
    side = "outputs" if parts[-2] in _BY_OUTPUTS else "inputs"
    if "self_attn" in parts:
        return "kv_heads" if parts[-2] in ("k_proj", "v_proj") else "heads", side
    return "experts" if "experts" in parts else "mlp", side


def _share(width: int, unit: int, rank: int, size: int) -> range:
    if (units := width // unit) < size:
        raise StartupError(
            f"tensor_parallel_size {size} is too large: a layer that is {width} wide "
            f"has only {units} blocks of {unit} to share out"
        )
    return range(units * rank // size * unit, units * (rank + 1) // size * unit)


def _cut(tensor: StoredTensor, share: range, side: str, rank: int) -> StoredTensor:
    start, stop = share.start, share.stop
    if len(tensor.shape) == 1:
        if side == "outputs":
            return from_floats(tensor.floats()[start:stop])
        # The bias of a sum is added once.
        return from_floats(np.zeros(tensor.shape, np.float32)) if rank else tensor
    if side == "outputs":
        shape = len(share), tensor.shape[1]
        return StoredTensor(tensor.format, shape, lambda: tensor.read()[start:stop])
    values, size = KERNEL_FORMATS[tensor.format]
    columns = slice(start // values * size, stop // values * size)
    shape = tensor.shape[0], len(share)
    return StoredTensor(tensor.format, shape, lambda: tensor.read()[:, columns].copy())
