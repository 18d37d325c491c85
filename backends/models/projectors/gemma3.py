"""Gemma 3's projector."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from backends.models.family import less_one, plus_one
from backends.models.projectors.layout import (
    BILINEAR,
    SIGLIP_NAMES,
    ProjectorLayout,
    Settings,
    Tensors,
    colour_keys,
    colour_settings,
    siglip_settings,
    tower_keys,
    with_mlps_in_order,
)
from backends.weights.gguf.keys import Keys

_NORM = "mm.soft_emb_norm.weight"
_USUAL_SCALE_FACTOR = 4


def _settings(keys: Keys) -> Settings:
    vision = siglip_settings(keys)
    patches_across = vision["image_size"] // vision["patch_size"]
    scale_factor = keys.size("vision.projector.scale_factor", _USUAL_SCALE_FACTOR)
    return {"vision_config": vision, "mm_tokens_per_image": (patches_across // scale_factor) ** 2}


def _processor(keys: Keys) -> Settings:
    edge = keys.size("vision.image_size")
    image = {
        "size": {"height": edge, "width": edge},
        "resample": BILINEAR,
        "do_pan_and_scan": False,
    }
    return {"image_processor": colour_settings(keys) | image}


def _restore(config: Any, tensors: Tensors) -> Tensors:
    return with_mlps_in_order(config, tensors) | {_NORM: less_one(tensors[_NORM])}


def _keys(config: Any, image: Mapping[str, Any]) -> Settings:
    vision = config.vision_config
    scale_factor = vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image)
    keys = tower_keys(vision, vision.image_size, vision.layer_norm_eps) | colour_keys(image)
    return keys | {"use_gelu": True, "vision.projector.scale_factor": scale_factor}


def _store(config: Any, tensors: Tensors) -> Tensors:
    return tensors | {_NORM: plus_one(tensors[_NORM])}


_NAMES = {
    "mm_soft_emb_norm.weight": _NORM,
    "mm_input_projection_weight": "mm.input_projection.weight",
}
_GEMMA3 = ProjectorLayout(
    projector_type="gemma3",
    model_types={"gemma3": "gemma3"},
    names=SIGLIP_NAMES | _NAMES,
    placeholders={"image_token_index": "<image_soft_token>"},
    delimiters=("<start_of_image>", "<end_of_image>"),
    markers={"image": "<start_of_image>"},
    settings=_settings,
    processor=_processor,
    restore=_restore,
    keys=_keys,
    store=_store,
)
LAYOUTS = (_GEMMA3,)
