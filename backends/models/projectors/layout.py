"""What a file in `projectors/` supplies, and the parts that several share."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from backends.contract.errors import StartupError
from backends.weights.gguf.keys import Keys
from backends.weights.tensors import StoredTensor

Settings: TypeAlias = dict[str, Any]
# By their names in the file.
Tensors: TypeAlias = dict[str, StoredTensor]

SIGLIP_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "layers.{}.layer_norm1": "v.blk.{}.ln1",
    "layers.{}.self_attn.q_proj": "v.blk.{}.attn_q",
    "layers.{}.self_attn.k_proj": "v.blk.{}.attn_k",
    "layers.{}.self_attn.v_proj": "v.blk.{}.attn_v",
    "layers.{}.self_attn.out_proj": "v.blk.{}.attn_out",
    "layers.{}.layer_norm2": "v.blk.{}.ln2",
    "layers.{}.mlp.fc1": "v.blk.{}.ffn_up",
    "layers.{}.mlp.fc2": "v.blk.{}.ffn_down",
    "post_layernorm": "v.post_ln",
}
CHANNELS = 3
# The values of a processor's `resample`.
LANCZOS = 1
BILINEAR = 2
BICUBIC = 3


@dataclass(frozen=True, kw_only=True)
class ProjectorLayout:
    """One `clip.projector_type`, as llama.cpp's converter writes it."""

    projector_type: str
    # The `model_type` that it makes of a GGUF model, by the model's architecture.
    model_types: Mapping[str, str]
    # The file's name for each module, by the end of its name in transformers. `{}` is a number.
    names: Mapping[str, str]
    # The tokens that features replace, by the config's name for their id.
    placeholders: Mapping[str, str]
    # The tokens that the processor writes around those.
    delimiters: tuple[str, ...]
    # What a chat template writes for each type of part. It stands in where a template cannot.
    markers: Mapping[str, str]

    # Reading: from the projector's keys, the config beside the language model's.
    settings: Callable[[Keys], Settings]
    # From the same keys, what `processor_config.json` would have.
    processor: Callable[[Keys], Settings]
    # Changes the language model's config by those of its keys that matter only with pictures.
    adjust_text: Callable[[Any, Keys], None] = lambda text, keys: None
    # Undoes what the converter did to the tensors, given the whole config. It reads no matrix.
    restore: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors

    # Writing: the keys under `clip.`, from the whole config and the image processor's.
    keys: Callable[[Any, Mapping[str, Any]], Settings]
    # The keys that the model's own file gains, under its architecture.
    model_keys: Callable[[Any], Settings] = lambda config: {}
    store: Callable[[Any, Tensors], Tensors] = lambda config, tensors: tensors
    # The tokens whose embedding llama.cpp wants in the file, by the name of that tensor.
    embeddings: Mapping[str, str] = field(default_factory=dict)

    def in_file(self, name: str) -> str | None:
        """Return the file's name for one of transformers' tensors."""
        for module, stored in self.names.items():
            pattern = re.escape(module).replace(r"\{\}", r"(\d+)")
            if found := re.search(rf"(?:^|\.){pattern}(\.\w+|)$", name):
                *numbers, ending = found.groups()
                return stored.format(*numbers) + ending
        return None

    def is_spare(self, in_file: str) -> bool:
        """Tell whether a tensor is for audio, or a copy of a token's embedding."""
        return in_file.startswith(("a.", "mm.a.", "v.token_embd."))


def shape_of(keys: Keys, name: str) -> tuple[int, ...]:
    if name not in keys.file.tensors:
        raise StartupError(f"{keys.file.path} lacks the tensor {name}")
    return keys.file.tensors[name].shape


def layer_count(keys: Keys) -> int:
    return keys.size("vision.block_count", largest=len(keys.file.tensors))


def mlp_width(keys: Keys) -> int:
    """Return the width of a block's MLP. Some files have no key for it, or a wrong one."""
    return max(shape_of(keys, "v.blk.0.ffn_up.weight"))


def tower_settings(keys: Keys) -> Settings:
    """Return a tower's sizes, under the names that most vision configs give them."""
    return {
        "hidden_size": keys.size("vision.embedding_length"),
        "intermediate_size": mlp_width(keys),
        "num_hidden_layers": layer_count(keys),
        "num_attention_heads": keys.size("vision.attention.head_count"),
        "patch_size": keys.size("vision.patch_size"),
    }


def siglip_settings(keys: Keys) -> Settings:
    return tower_settings(keys) | {
        "image_size": keys.size("vision.image_size"),
        "layer_norm_eps": keys.required("vision.attention.layer_norm_epsilon", float),
        "hidden_act": "gelu_pytorch_tanh",
    }


def colour_settings(keys: Keys) -> Settings:
    """Return the mean and the spread by which a processor normalises each colour."""
    settings: Settings = {"do_rescale": True, "rescale_factor": 1 / 255}
    for name in ("image_mean", "image_std"):
        values = keys.required(f"vision.{name}", list)
        if list(map(type, values)) != [float] * CHANNELS:
            raise StartupError(f"in {keys.file.path}, {name} lacks a number for each colour")
        settings[name] = values
    is_plain = not any(settings["image_mean"]) and set(settings["image_std"]) == {1}
    return settings | {"do_normalize": not is_plain}


def tower_keys(vision: Any, image_size: int, epsilon: float) -> Settings:
    """Return the keys that every tower has."""
    has_qwen_names = hasattr(vision, "depth")
    heads = vision.num_heads if has_qwen_names else vision.num_attention_heads
    return {
        "vision.embedding_length": vision.hidden_size,
        "vision.feed_forward_length": vision.intermediate_size,
        "vision.block_count": vision.depth if has_qwen_names else vision.num_hidden_layers,
        "vision.attention.head_count": heads,
        "vision.attention.layer_norm_epsilon": float(epsilon),
        "vision.patch_size": vision.patch_size,
        "vision.image_size": image_size,
    }


def colour_keys(image: Mapping[str, Any]) -> Settings:
    keys = {}
    for name in ("image_mean", "image_std"):
        values = image[name] if isinstance(image[name], list) else [image[name]] * CHANNELS
        keys[f"vision.{name}"] = list(map(float, values))
    return keys


def with_mlps_in_order(config: Any, tensors: Tensors) -> Tensors:
    """Swap `ffn_up` and `ffn_down` in an older file, which calls each by the other's name."""
    outputs, inputs = tensors["v.blk.0.ffn_up.weight"].shape
    if outputs >= inputs:
        return tensors
    other = {"up": "ffn_down", "down": "ffn_up"}
    return {
        re.sub(r"ffn_(up|down)\b", lambda found: other[found[1]], name): tensor
        for name, tensor in tensors.items()
    }
