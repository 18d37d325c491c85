"""What a GGUF file's header says about its model."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.weights.gguf.reader import GgufFile

log = logging.getLogger("tidemill.model")

_LARGEST_SIZE = 1 << 24
# The linear layers after an embedder's pooling.
DENSE_NAMES = ("dense_2", "dense_3")
_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
# Settings that change results, each with the value at which it does not.
_NEUTRAL = {
    **dict.fromkeys(("attention.causal", "expert_weights_scale", "attention.output_scale"), 1),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), 1),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), 0),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"), 0),
    **dict.fromkeys(("attention.temperature_scale", "attention.shared_kv_layers"), 0),
    **dict.fromkeys(("use_parallel_residual", "rope.scaling.alpha", "expert_count"), 0),
    "rope.scaling.yarn_ext_factor": 1,
}
# They follow from the tensors' shapes, or concern images, training or embeddings.
_WITHOUT_EFFECT = re.compile(
    r"vocab_size|attention\.value_length.*|rope\.dimension_sections|rope\.scaling\.finetuned"
    r"|rope\.scaling\.original_context_length|pooling_type|(vision|audio|mm)\..*"
    r"|dense_\d_feat_(in|out)|n_deepstack_layers|ple\.image_token_id|normalize_embeddings"
    # These are read wherever they apply.
    r"|rope\.scale_linear|rope\.scaling\.yarn_(beta_.*|attn_factor|log_multiplier)"
)
# Where a family does not read one of these, it may only repeat another key.
_REPEATS = {
    "rope.freq_base_swa": "rope.freq_base",
    "rope.dimension_count_swa": "rope.dimension_count",
    "attention.key_length_swa": "attention.key_length",
    "attention.head_count_kv": "attention.head_count",
    "attention.layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "attention.layer_norm_rms_epsilon": "attention.layer_norm_epsilon",
}

# A prediction layer is a file's next block, with these tensors beside a block's usual ones.
_PREDICTION_TENSORS = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
}


class Keys:
    """Reads the keys under the architecture's name, and notes which have been read."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture = file.required("general.architecture", str)
        prefix = f"{self.architecture}."
        self._unread = {
            key.removeprefix(prefix): value
            for key, value in file.metadata.items()
            if key.startswith(prefix)
        }

    def size(self, name: str, default: int | None = None, largest: int = _LARGEST_SIZE) -> int:
        """Return a positive integer. Without a default, the key is required."""
        is_absent = f"{self.architecture}.{name}" not in self.file.metadata
        value: int = default if default and is_absent else self.required(name, int)
        return self._checked(name, value, 1, largest)

    def sizes(self, name: str, default: int | None = None) -> list[int]:
        """Return a size for each layer. A file has one value for all, or a list."""
        given = self.optional(name, object)
        if not isinstance(given, list):
            return [self.size(name, default)] * self.layers
        if len(given) < self.layers or not all(isinstance(size, int) for size in given):
            raise StartupError(f"in {self.file.path}, {name} lacks a number for each layer")
        return [self._checked(name, size, 0, _LARGEST_SIZE) for size in given[: self.layers]]

    def required(self, name: str, kind: type[Any]) -> Any:
        self._unread.pop(name, None)
        return self.file.required(f"{self.architecture}.{name}", kind)

    def optional(self, name: str, kind: type[Any]) -> Any:
        self._unread.pop(name, None)
        return self.file.optional(f"{self.architecture}.{name}", kind)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.file.tensors)

    def values(self, tensor: str) -> NDArray[np.float32] | None:
        """Return a tensor as floats, or None if the file lacks it."""
        stored = self.file.tensors.get(tensor)
        return stored.floats() if stored else None

    @property
    def layers(self) -> int:
        """The number of layers, without those at the end that only draft tokens."""
        count = self.size("block_count", largest=len(self.file.tensors))
        drafting = self.optional("nextn_predict_layers", int) or 0
        return count - self._checked("nextn_predict_layers", drafting, 0, count - 1)

    def finish(self) -> None:
        """Refuse the unread keys that would change results, and warn of the others."""
        unknown = []
        for name, value in self._unread.items():
            if self._is_without_effect(name, value):
                continue
            if name in _NEUTRAL or name.startswith(("rope.", "attention.")):
                key = f"{self.architecture}.{name}"
                raise StartupError(
                    f"{self.file.path} sets {key} to {value}, which is not supported"
                )
            unknown.append(name)
        if unknown:
            log.warning("These keys of %s are not used: %s", self.file.path, ", ".join(unknown))

    def _is_without_effect(self, name: str, value: Any) -> bool:
        if name in _NEUTRAL and isinstance(value, bool):
            return value == _NEUTRAL[name]
        # For a number, llama.cpp takes 0 to mean that it is not set.
        if not value or value == _NEUTRAL.get(name) or _WITHOUT_EFFECT.fullmatch(name):
            return True
        repeated = f"{self.architecture}.{_REPEATS.get(name)}"
        return name in _REPEATS and value == self.file.metadata.get(repeated)

    def _checked(self, name: str, value: int, least: int, largest: int) -> int:
        if not least <= value <= largest:
            key = f"{self.architecture}.{name}"
            raise StartupError(f"in {self.file.path}, {key} is {value}, which cannot be right")
        return value


class TensorNames:
    """Translates transformers' tensor names into GGUF's.

    `renamed` has the names that the gguf package does not translate, those of a layer without
    their prefix. The `blocks` past the `layers` draft tokens.
    """

    def __init__(
        self, architecture: str, layers: int, blocks: int, renamed: Mapping[str, str]
    ) -> None:
        self._map = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], blocks)
        self._layers = layers
        self._renamed = renamed
        drafting = range(layers, blocks)
        # LongRoPE's factors are read into the config.
        self._spare = ("rope_factors_", *(f"blk.{index}." for index in drafting))

    @staticmethod
    def of(keys: Keys, renamed: Mapping[str, str], like: str | None = None) -> TensorNames:
        """`like` is an architecture that the package knows, if it lacks the file's own."""
        return TensorNames(
            like or keys.architecture, keys.layers, keys.size("block_count"), renamed
        )

    def in_file(self, name: str) -> str | None:
        if name == "score.weight":
            return "cls.output.weight"
        if name.partition(".")[0] in DENSE_NAMES:
            return name.replace(".linear.", ".")
        if name in _PREDICTION_TENSORS:
            return f"blk.{self._layers}.{_PREDICTION_TENSORS[name]}"
        name = name.replace("mtp.layers.0.", f"model.layers.{self._layers}.")
        if own_name := self._own_name(name):
            return own_name
        in_layer = re.fullmatch(r"(?:\w+\.)?layers\.(\d+)\.(.+)", name)
        if in_layer and (own_name := self._own_name(in_layer[2])):
            # A tensor that the file has outside its blocks starts with a slash.
            is_outside = own_name.startswith("/")
            return own_name[1:] if is_outside else f"blk.{in_layer[1]}.{own_name}"
        gguf_name: str | None = self._map.get_name(name, (".weight", ".bias"))
        return gguf_name

    def _own_name(self, name: str) -> str | None:
        """Look a tensor up in `renamed`, by its own name or by its module's."""
        if name in self._renamed:
            return self._renamed[name]
        module, _, kind = name.rpartition(".")
        if module in self._renamed and kind in ("weight", "bias"):
            return f"{self._renamed[module]}.{kind}"
        return None

    def is_spare(self, in_file: str) -> bool:
        """Tell whether a tensor of the file may stay unused."""
        return in_file.startswith(self._spare)
