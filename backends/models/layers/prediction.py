"""A layer for multi-token prediction (MTP), which some models are trained with."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.decoder import DraftHead
from backends.models.layers.blocks import DecoderBuilder, Layer
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op, RmsNorm
from backends.models.rope import context_length
from backends.models.weights import Weights
from backends.weights.formats import KERNEL_FORMATS


def prediction_layer(config: Any, weights: Weights, block: Layer) -> DraftHead | None:
    """Return the head that has this block, or None if the checkpoint comes without one."""
    own = weights / "mtp"
    if not own.has("fc.weight"):
        return None
    width = config.hidden_size

    def normed(rows: Op, name: str) -> Op:
        return RmsNorm(rows, own.norm(name, width), config.rms_norm_eps)

    served = DecoderBuilder(config, weights)
    of_token, of_hidden = _halves(own.matrix("fc", width, 2 * width))
    embedded = normed(ops.Embed(served.embedding), "pre_fc_norm_embedding")
    earlier = normed(ops.Input(DraftHead.INPUT, width), "pre_fc_norm_hidden")
    rows = block(Linear(embedded, of_token) + Linear(earlier, of_hidden), own / "layers.0")
    logits = Linear(ops.Select(normed(rows, "norm")), served.lm_head())
    return DraftHead(logits, context_length(config))


def _halves(matrix: Matrix) -> list[Matrix]:
    """Split a matrix that takes two rows side by side into a matrix for each."""
    width = matrix.inputs // 2
    if width % KERNEL_FORMATS[matrix.format].block_values:
        raise StartupError(f"a block of {matrix.name} spans both of its inputs")
    [tensor] = matrix.stack
    halves = []
    for start in (0, width):
        half = tensor.columns(range(start, start + width))
        halves.append(replace(matrix, name=f"{matrix.name}[{start}]", stack=(half,)))
    return halves
