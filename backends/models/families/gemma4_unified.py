"""The Gemma 4 that has no vision tower of its own. Its text is the same, and so is its GGUF.

A square of pixels becomes a token through two projections, and the decoder does the rest.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from backends.models import ops
from backends.models.encoder import Encoder
from backends.models.families.gemma4 import build
from backends.models.family import Family, VisionSupport
from backends.models.layers import dense, find_scope, layer_norm
from backends.models.layers.gemma4_vision import embed_places, longest_run, project_tokens
from backends.models.weights import Weights

_EPSILON = 1e-5
_POSITIONS = "pos_embedding"


def build_embedder(config: Any, weights: Weights) -> Encoder:
    vision = config.vision_config
    width = vision.mm_embed_dim
    embedder = find_scope(weights, ("vision_embedder", "embed_vision"), _POSITIONS)

    rows: ops.Op = ops.Input("patches", 3 * vision.model_patch_size**2)
    rows = layer_norm(rows, embedder / "patch_ln1", _EPSILON)
    rows = dense(rows, embedder, "patch_dense", width)
    rows = layer_norm(rows, embedder / "patch_ln2", _EPSILON)

    stored = embedder.tensor(_POSITIONS, vision.mm_posemb_size, 2, width)
    in_turns = replace(stored, shape=(2 * vision.mm_posemb_size, width))
    tables = [in_turns.rows(slice(axis, None, 2)) for axis in range(2)]
    rows = rows + embed_places(embedder.prefix + _POSITIONS, tables)
    return project_tokens(config, weights, layer_norm(rows, embedder / "pos_norm", _EPSILON))


_VISION = VisionSupport(
    build_embedder, "gemma4:Gemma4UnifiedProcessor", is_optional=True, longest_run=longest_run
)
FAMILY = Family(build, vision=_VISION, saved_as="gemma4")
