"""The projectors of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.models.projectors.layout import (
    BICUBIC,
    ProjectorLayout,
    Settings,
    Tensors,
    colour_keys,
    colour_settings,
    shape_of,
    tower_keys,
    tower_settings,
    with_mlps_in_order,
)
from backends.weights.gguf.keys import Keys
from backends.weights.tensors import StoredTensor, computed, concatenated

# The convolution over two frames is stored as one for each.
_FRAME_KERNELS = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_EPSILON = 1e-6
# The least and the most pixels in the published processors. Few files state those of images.
_QWEN25_IMAGE_PIXELS = (56 * 56, 28 * 28 * 16384)
_QWEN3_IMAGE_PIXELS = (1 << 16, 1 << 24)
_QWEN3_VIDEO_PIXELS = {"shortest_edge": 1 << 12, "longest_edge": 3 << 23}
_QWEN25_WINDOW = 112
_QWEN25_POSITIONS_PER_SECOND = 2
# llama.cpp needs the key, and has no use for it.
_QWEN25_IMAGE_SIZE = 560
_PLACEHOLDERS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
_DELIMITERS = ("<|vision_start|>", "<|vision_end|>")
_MARKERS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
_SHARED_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "blocks.{}.norm1": "v.blk.{}.ln1",
    "blocks.{}.attn.qkv": "v.blk.{}.attn_qkv",
    "blocks.{}.attn.proj": "v.blk.{}.attn_out",
    "blocks.{}.norm2": "v.blk.{}.ln2",
}
_QWEN25_NAMES = _SHARED_NAMES | {
    "blocks.{}.mlp.gate_proj": "v.blk.{}.ffn_gate",
    "blocks.{}.mlp.up_proj": "v.blk.{}.ffn_up",
    "blocks.{}.mlp.down_proj": "v.blk.{}.ffn_down",
    "merger.ln_q": "v.post_ln",
    "merger.mlp.{}": "mm.{}",
}
_QWEN3_NAMES = _SHARED_NAMES | {
    "pos_embed": "v.position_embd",
    "blocks.{}.mlp.linear_fc1": "v.blk.{}.ffn_up",
    "blocks.{}.mlp.linear_fc2": "v.blk.{}.ffn_down",
    "deepstack_merger_list.{}.norm": "v.deepstack.{}.norm",
    "deepstack_merger_list.{}.linear_fc1": "v.deepstack.{}.fc1",
    "deepstack_merger_list.{}.linear_fc2": "v.deepstack.{}.fc2",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}


def _vision_settings(keys: Keys) -> Settings:
    settings = tower_settings(keys)
    settings["depth"] = settings.pop("num_hidden_layers")
    settings["num_heads"] = settings.pop("num_attention_heads")
    return settings | {
        "spatial_merge_size": keys.size("vision.spatial_merge_size", 2),
        "temporal_patch_size": len(_FRAME_KERNELS),
        "out_hidden_size": shape_of(keys, "mm.2.weight")[0],
    }


def _image_settings(keys: Keys, usual_pixels: tuple[int, int]) -> Settings:
    least = keys.size("vision.image_min_pixels", usual_pixels[0])
    most = keys.size("vision.image_max_pixels", usual_pixels[1], largest=1 << 32)
    size = {"shortest_edge": least, "longest_edge": most}
    return colour_settings(keys) | {"size": size, "resample": BICUBIC}


def _image_keys(config: Any, image: Mapping[str, Any], image_size: int) -> Settings:
    vision = config.vision_config
    own = {
        "vision.spatial_merge_size": vision.spatial_merge_size,
        "vision.image_min_pixels": image.get("min_pixels") or image["size"]["shortest_edge"],
        "vision.image_max_pixels": image.get("max_pixels") or image["size"]["longest_edge"],
    }
    return tower_keys(vision, image_size, _EPSILON) | colour_keys(image) | own


def _with_sections(text: Any, keys: Keys) -> None:
    """Say how many of the rope's pairs turn with time, with height and with width."""
    if sections := keys.optional("rope.dimension_sections", list):
        if list(map(type, sections[:3])) != [int] * 3:
            raise StartupError(f"in {keys.file.path}, rope.dimension_sections is malformed")
        text.rope_parameters = text.rope_parameters | {"mrope_section": sections[:3]}


def _joined(tensors: Tensors) -> Tensors:
    """Join the two frames' kernels, and the queries, keys and values that a file has apart."""
    tensors = dict(tensors)
    if all(name in tensors for name in _FRAME_KERNELS):
        kernels = [tensors.pop(name) for name in _FRAME_KERNELS]
        if kernels[0].shape != kernels[1].shape:
            raise StartupError("the kernels for the two frames differ in shape")
        shape = (*kernels[0].shape[:2], len(kernels), *kernels[0].shape[2:])
        tensors[_FRAME_KERNELS[0]] = computed(
            shape, lambda: np.stack([kernel.floats() for kernel in kernels], axis=2)
        )
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [name.replace("attn_q", f"attn_{kind}") for kind in "qkv"]
        if all(part in tensors for part in parts):
            fused = concatenated([tensors.pop(part) for part in parts])
            tensors[name.replace("attn_q", "attn_qkv")] = fused
    return tensors


def _with_a_kernel_for_each_frame(tensors: Tensors) -> Tensors:
    kernel = tensors[_FRAME_KERNELS[0]]
    shape = (*kernel.shape[:2], *kernel.shape[3:])

    def of_frame(frame: int) -> StoredTensor:
        return computed(shape, lambda: kernel.floats()[:, :, frame])

    return tensors | {name: of_frame(frame) for frame, name in enumerate(_FRAME_KERNELS)}


def _qwen25_settings(keys: Keys) -> Settings:
    vision = _vision_settings(keys)
    # Ollama lists the layers without a window, and llama.cpp gives their period.
    full_layers = keys.optional("vision.fullatt_block_indexes", list)
    if not full_layers:
        period = keys.size("vision.n_wa_pattern")
        full_layers = list(range(period - 1, vision["depth"], period))
    vision |= {
        "fullatt_block_indexes": full_layers,
        "window_size": keys.size("vision.window_size", _QWEN25_WINDOW),
        "tokens_per_second": keys.size("vision.tokens_per_second", _QWEN25_POSITIONS_PER_SECOND),
    }
    return {"vision_config": vision}


def _qwen25_keys(config: Any, image: Mapping[str, Any]) -> Settings:
    vision = config.vision_config
    return _image_keys(config, image, _QWEN25_IMAGE_SIZE) | {
        "use_silu": True,
        "vision.n_wa_pattern": min(vision.fullatt_block_indexes, default=vision.depth) + 1,
        "vision.window_size": vision.window_size,
        # This key is ours.
        "vision.tokens_per_second": vision.tokens_per_second,
    }


def _qwen25_store(config: Any, tensors: Tensors) -> Tensors:
    stored = _with_a_kernel_for_each_frame(tensors)
    width = config.vision_config.hidden_size
    for name in [name for name in stored if ".attn_qkv." in name]:
        fused = stored.pop(name)
        for index, kind in enumerate("qkv"):
            rows = slice(index * width, (index + 1) * width)
            stored[name.replace("attn_qkv", f"attn_{kind}")] = fused.rows(rows)
    return stored


def _qwen3_settings(keys: Keys) -> Settings:
    flags = keys.optional("vision.is_deepstack_layers", list) or []
    own = {
        "num_position_embeddings": shape_of(keys, "v.position_embd.weight")[0],
        "deepstack_visual_indexes": [layer for layer, flag in enumerate(flags) if flag],
    }
    return {"vision_config": _vision_settings(keys) | own}


def _qwen3_processor(keys: Keys) -> Settings:
    return {
        "image_processor": _image_settings(keys, _QWEN3_IMAGE_PIXELS),
        "video_processor": {"size": _QWEN3_VIDEO_PIXELS},
    }


def _deepstack_layers(config: Any) -> list[int]:
    return list(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())


def _qwen3_keys(config: Any, image: Mapping[str, Any]) -> Settings:
    vision = config.vision_config
    image_size = math.isqrt(vision.num_position_embeddings) * vision.patch_size
    flags = [layer in _deepstack_layers(config) for layer in range(vision.depth)]
    own = {"use_gelu": True, "vision.is_deepstack_layers": flags}
    return _image_keys(config, image, image_size) | own


def _qwen3_model_keys(config: Any) -> Settings:
    count = len(_deepstack_layers(config))
    return {"n_deepstack_layers": count} if count else {}


def _renumbered(tensors: Tensors, numbers: Mapping[int, int]) -> Tensors:
    """Give the DeepStack mergers other numbers: transformers counts them, a file names layers."""

    def new_number(found: re.Match[str]) -> str:
        return str(numbers.get(int(found[0]), found[0]))

    rename = partial(re.sub, r"(?<=^v\.deepstack\.)\d+", new_number)
    return {rename(name): tensor for name, tensor in tensors.items()}


def _qwen3_restore(config: Any, tensors: Tensors) -> Tensors:
    numbers = {layer: number for number, layer in enumerate(_deepstack_layers(config))}
    return _renumbered(_joined(tensors), numbers)


def _qwen3_store(config: Any, tensors: Tensors) -> Tensors:
    layers = dict(enumerate(_deepstack_layers(config)))
    return _renumbered(_with_a_kernel_for_each_frame(tensors), layers)


_QWEN3 = ProjectorLayout(
    projector_type="qwen3vl_merger",
    model_types={
        "qwen3vl": "qwen3_vl",
        "qwen3vlmoe": "qwen3_vl_moe",
        "qwen35": "qwen3_5",
        "qwen35moe": "qwen3_5_moe",
    },
    names=_QWEN3_NAMES,
    placeholders=_PLACEHOLDERS,
    delimiters=_DELIMITERS,
    markers=_MARKERS,
    settings=_qwen3_settings,
    processor=_qwen3_processor,
    adjust_text=_with_sections,
    restore=_qwen3_restore,
    keys=_qwen3_keys,
    model_keys=_qwen3_model_keys,
    store=_qwen3_store,
)
_QWEN25 = ProjectorLayout(
    projector_type="qwen2.5vl_merger",
    model_types={"qwen2vl": "qwen2_5_vl"},
    names=_QWEN25_NAMES,
    placeholders=_PLACEHOLDERS,
    delimiters=_DELIMITERS,
    markers=_MARKERS,
    settings=_qwen25_settings,
    processor=lambda keys: {"image_processor": _image_settings(keys, _QWEN25_IMAGE_PIXELS)},
    adjust_text=_with_sections,
    restore=lambda config, tensors: _joined(with_mlps_in_order(config, tensors)),
    keys=_qwen25_keys,
    store=_qwen25_store,
)
LAYOUTS = (_QWEN25, _QWEN3)
