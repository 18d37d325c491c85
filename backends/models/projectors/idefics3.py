"""The projector of SmolVLM and Idefics3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from backends.models.projectors.layout import (
    LANCZOS,
    SIGLIP_NAMES,
    ProjectorLayout,
    Settings,
    colour_keys,
    colour_settings,
    siglip_settings,
    tower_keys,
    with_mlps_in_order,
)
from backends.weights.gguf.keys import Keys

# Older files do not say how far a picture is scaled. All published models have this many tiles.
_TILES_ACROSS = 4


def _settings(keys: Keys) -> Settings:
    scale_factor = keys.size("vision.projector.scale_factor")
    return {"vision_config": siglip_settings(keys), "scale_factor": scale_factor}


def _processor(keys: Keys) -> Settings:
    tile_edge = keys.size("vision.image_size")
    longest_edge = keys.size("vision.preproc_image_size", _TILES_ACROSS * tile_edge)
    image = {
        "size": {"longest_edge": longest_edge},
        "max_image_size": {"longest_edge": tile_edge},
        "do_resize": True,
        "resample": LANCZOS,
    }
    return {"image_processor": colour_settings(keys) | image}


def _keys(config: Any, image: Mapping[str, Any]) -> Settings:
    vision = config.vision_config
    own = {
        "use_gelu": True,
        "vision.projector.scale_factor": config.scale_factor,
        "vision.preproc_image_size": image["size"]["longest_edge"],
    }
    return tower_keys(vision, vision.image_size, vision.layer_norm_eps) | colour_keys(image) | own


_IDEFICS3 = ProjectorLayout(
    projector_type="idefics3",
    model_types={"llama": "idefics3"},
    names=SIGLIP_NAMES | {"modality_projection.proj": "mm.model.fc"},
    placeholders={"image_token_id": "<image>"},
    delimiters=("<fake_token_around_image>",),
    markers={"image": "<image>"},
    settings=_settings,
    processor=_processor,
    restore=with_mlps_in_order,
    keys=_keys,
)
LAYOUTS = (_IDEFICS3,)
