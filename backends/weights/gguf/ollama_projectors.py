"""Makes an mmproj file's header of the vision tower that Ollama keeps in a model's own file.

The names are those of Ollama's converter, and what its files leave unsaid is as Ollama has it in
`llama/compat/llama-ollama-compat.cpp`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from backends.contract.errors import StartupError
from backends.weights.gguf.ollama_layouts import MEDIA_TENSORS
from backends.weights.gguf.reader import GgufFile
from backends.weights.gguf.rope_order import side_by_side

PROJECTOR_ARCHITECTURE = "clip"
_HALVES = [0.5, 0.5, 0.5]
_CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
_CLIP_SPREAD = [0.26862954, 0.26130258, 0.27577711]
_EPSILON = "vision.attention.layer_norm_epsilon"
# Each pattern, with what stands in its place in llama.cpp's name.
_GEMMA3_NAMES = {
    r"^v\.(patch|position)_embedding\.": r"v.\1_embd.",
    r"^v\.post_layernorm\.": "v.post_ln.",
    r"\.layer_norm([12])\.": r".ln\1.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.fc1\.": ".ffn_up.",
    r"\.mlp\.fc2\.": ".ffn_down.",
    r"^mm\.mm_": "mm.",
}
_MISTRAL_NAMES = {
    r"^v\.patch_conv\.": "v.patch_embd.",
    r"^v\.encoder_norm\.": "v.pre_ln.",
    r"\.attn_output\.": ".attn_out.",
    r"\.attn_norm\.": ".ln1.",
    r"\.ffn_norm\.": ".ln2.",
    r"^mm\.linear_": "mm.",
    r"\.merging_layer\.": ".",
    r"^mm\.norm\.": "mm.input_norm.",
}
_QWEN25_NAMES = {
    r"^v\.patch_embd_0\.": "v.patch_embd.",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"^v\.merger\.ln_q\.": "v.post_ln.",
    r"^v\.merger\.mlp\.": "mm.",
}
_QWEN3_NAMES = {
    r"^v\.pos_embed\.": "v.position_embd.",
    r"^v\.patch_embed\.": "v.patch_embd.",
    r"^v\.merger\.norm\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"\.mlp\.linear_fc1\.": ".ffn_up.",
    r"\.mlp\.linear_fc2\.": ".ffn_down.",
    r"\.linear_fc": ".fc",
    r"\.norm([12])\.": r".ln\1.",
}


class _Tower:
    """The tower's part of a header, to be changed. Its keys are those under `clip.`."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        prefix = f"{architecture}."
        # The converter writes a zero for a setting that the config lacks. `rope.` is the model's.
        self.keys: dict[str, Any] = {
            key.removeprefix(prefix): value
            for key, value in file.metadata.items()
            if key.startswith(prefix) and value and not key.startswith(f"{prefix}rope.")
        }
        self.tensors = {
            name: tensor for name, tensor in file.tensors.items() if name.startswith(MEDIA_TENSORS)
        }

    def rename_keys(self, renamed: dict[str, str]) -> None:
        self.keys = {renamed.get(key, key): value for key, value in self.keys.items()}

    def rename_tensors(self, renamed: dict[str, str]) -> None:
        for pattern, new in renamed.items():
            self.tensors = {re.sub(pattern, new, name): each for name, each in self.tensors.items()}

    def describe(self, projector_type: str, mean: list[float], spread: list[float]) -> None:
        defaults = {"vision.image_mean": mean, "vision.image_std": spread, _EPSILON: 1e-6}
        self.keys = defaults | self.keys | {"projector_type": projector_type}


def has_tower(file: GgufFile) -> bool:
    return any(name.startswith("v.") for name in file.tensors)


def as_projector(file: GgufFile) -> GgufFile:
    """Return an mmproj file as it is, and of a model's file the tower. No weight is read."""
    architecture = file.required("general.architecture", str)
    if architecture == PROJECTOR_ARCHITECTURE:
        return file
    if not has_tower(file):
        raise StartupError(f"it is no mmproj file, but a {architecture} without a vision tower")
    if architecture not in _TRANSLATORS:
        raise StartupError(f"the vision tower within a {architecture} is not supported")
    tower = _Tower(file, architecture)
    _TRANSLATORS[architecture](tower)
    metadata = {f"{PROJECTOR_ARCHITECTURE}.{key}": value for key, value in tower.keys.items()}
    metadata["general.architecture"] = PROJECTOR_ARCHITECTURE
    return GgufFile(file.path, metadata, tower.tensors)


def _gemma3(tower: _Tower) -> None:
    tower.describe("gemma3", _HALVES, _HALVES)
    tower.rename_tensors(_GEMMA3_NAMES)
    if tokens := tower.keys.get("mm.tokens_per_image"):
        patches_across = tower.keys["vision.image_size"] // tower.keys["vision.patch_size"]
        tower.keys["vision.projector.scale_factor"] = patches_across // math.isqrt(tokens)


def _gemma4(tower: _Tower) -> None:
    tower.describe("gemma4v", [0.0, 0.0, 0.0], [1.0, 1.0, 1.0])
    # Some files have the tensors that standardise under their names in transformers.
    tower.rename_tensors({r"^model\.vision_tower\.": "v."})
    # A second copy of the ranges for clipping.
    tower.tensors.pop("v.clamp_data", None)


def _mistral3(tower: _Tower) -> None:
    tower.describe("pixtral", _CLIP_MEAN, _CLIP_SPREAD)
    tower.rename_keys({"spatial_merge_size": "vision.spatial_merge_size"})
    tower.rename_keys({"vision.rope.freq_base": "rope.freq_base"})
    tower.rename_tensors(_MISTRAL_NAMES)
    head_dim = tower.keys["vision.embedding_length"] // tower.keys["vision.attention.head_count"]
    # The converter reorders the language model's only.
    for name, tensor in tower.tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            tower.tensors[name] = side_by_side(tensor, head_dim)


def _qwen25_vl(tower: _Tower) -> None:
    tower.describe("qwen2.5vl_merger", _CLIP_MEAN, _CLIP_SPREAD)
    tower.keys.setdefault("vision.n_wa_pattern", 8)
    tower.rename_tensors(_QWEN25_NAMES)


def _qwen3_vl(tower: _Tower) -> None:
    tower.describe("qwen3vl_merger", _HALVES, _HALVES)
    tower.rename_keys({"vision.shortest_edge": "vision.image_min_pixels"})
    tower.rename_keys({"vision.longest_edge": "vision.image_max_pixels"})
    tower.rename_tensors(_QWEN3_NAMES)
    layers = tower.keys.get("vision.deepstack_visual_indexes", [])
    # No tower has more layers than tensors.
    tower.keys["vision.is_deepstack_layers"] = [n in layers for n in range(len(tower.tensors))]
    for number, layer in enumerate(layers):
        tower.rename_tensors({rf"^v\.deepstack_merger\.{number}\.": f"v.deepstack.{layer}."})
    # A tensor has at most four axes, so the outputs and the colours share one.
    kernel = tower.tensors["v.patch_embd.weight"]
    shape = (kernel.shape[0] // 3, 3, *kernel.shape[1:])
    tower.tensors["v.patch_embd.weight"] = replace(kernel, shape=shape)


_TRANSLATORS: dict[str, Callable[[_Tower], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "qwen25vl": _qwen25_vl,
    "qwen3vl": _qwen3_vl,
    "qwen3vlmoe": _qwen3_vl,
    "qwen35": _qwen3_vl,
    "qwen35moe": _qwen3_vl,
}
