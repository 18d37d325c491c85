"""Merges a LoRA adapter, as PEFT saves it, into the tensors of its base."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.text.files import read_json
from backends.weights.checkpoint import Checkpoint
from backends.weights.formats import FLOAT_FORMATS
from backends.weights.open_files import OpenFiles
from backends.weights.safetensors import tensors_in
from backends.weights.tensors import Bytes, StoredTensor, decode

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# Those that we act on, that only steer training, or that the tensors' names repeat.
_KNOWN_SETTINGS = {
    "peft_type",
    "base_model_name_or_path",
    "revision",
    "init_lora_weights",
    "fan_in_fan_out",
    "r",
    "rank_pattern",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "task_type",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "bias",
    "target_modules",
    "exclude_modules",
    "modules_to_save",
    "layers_to_transform",
    "layers_pattern",
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "runtime_config",
}
# Other initialisations, such as PiSSA, change the base's weights too.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# The same module has these in its name or not, depending on the class that was trained.
_WRAPPERS = {
    "backbone",
    "base_layer",
    "base_model",
    "language_model",
    "model",
    "text_model",
    "transformer",
}
_EMBEDDING = "embed_tokens.weight"
_LM_HEAD = "lm_head.weight"
_VALUES_AT_ONCE = 1 << 21
_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_DROPPED_BITS = 13


def plain_name(name: str) -> str:
    """Return a tensor's name without the parts that depend on the class that was trained."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


@dataclass(frozen=True)
class _Update:
    """The weight gains `scale * left @ right`. DoRA then sets each output's length."""

    left: StoredTensor
    right: StoredTensor
    scale: float
    lengths: StoredTensor | None

    def merged(self, base: StoredTensor) -> StoredTensor:
        # bfloat16 would round most of a small update away. float16 is as fast, and 8 times finer.
        is_float32 = base.format == "F32"
        dtype = np.float32 if is_float32 else np.float16

        def read() -> Bytes:
            left, right = _exact_factors(self.left.floats(), self.right.floats())
            rows = base.read()
            step = max(1, _VALUES_AT_ONCE // base.shape[1])
            result = np.empty(base.shape, dtype)
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                values = decode(rows[part], base.format) + left[part] @ right * self.scale
                if self.lengths:
                    # Unlike a sum, a running sum has one order.
                    norms = np.sqrt(np.cumsum(values * values, axis=1)[:, -1])
                    values *= (self.lengths.floats().ravel()[part] / norms)[:, None]
                if not np.abs(values).max() <= np.finfo(dtype).max:
                    raise StartupError("the adapter makes a weight too large, or not a number")
                result[part] = values if is_float32 else _dithered(values, start)
            return result.view(np.uint8)

        return StoredTensor("F32" if is_float32 else "F16", base.shape, read)


def _dithered(values: NDArray[np.float64], first_row: int) -> NDArray[np.float32]:
    """Cut values to float16's precision, up or down by a fixed pattern that is right on average.

    Rounding to the nearest would lose every update of under half a step, all in one direction.
    """
    places = np.arange(values.size, dtype=np.uint32) + np.uint32(first_row * values.shape[1])
    noise = (places.reshape(values.shape) * _GOLDEN_RATIO) >> (32 - _DROPPED_BITS)
    bits = values.astype(np.float32).view(np.uint32) + noise
    return (bits >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32)


def _exact_factors(
    left: NDArray[np.float32], right: NDArray[np.float32]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Round two factors so that their product in float64 has no rounding at all.

    They keep at least 21 bits. The product is then the same in whatever order a BLAS adds.
    """
    bits = (53 - len(right).bit_length()) // 2

    def rounded(values: NDArray[np.float32], axis: int) -> NDArray[np.float64]:
        _, exponents = np.frexp(np.abs(values).max(axis, keepdims=True))
        shift = bits - exponents
        integers = np.rint(np.ldexp(values.astype(np.float64), shift))
        return np.asarray(np.ldexp(integers, -shift))

    return rounded(left, 1), rounded(right, 0)


class Adapter:
    """An adapter's updates and its whole tensors, each by its `plain_name`."""

    def __init__(self, folder: Path, opened: OpenFiles) -> None:
        self.folder = folder
        self._settings = read_settings(folder)
        self._whole: dict[str, StoredTensor] = {}
        factors = defaultdict[str, dict[str, StoredTensor]](dict)
        for name, tensor in tensors_in(opened.at(folder / WEIGHTS)).items():
            if tensor.format not in FLOAT_FORMATS:
                raise StartupError(f"the adapter's {name} is stored as {tensor.format}")
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
            else:
                self._whole[plain_name(name)] = tensor
        self._updates = {
            plain_name(f"{module}.weight"): self._update(module, parts)
            for module, parts in factors.items()
        }
        self.names = {*self._whole, *self._updates}

    def adjust(self, config: Any) -> None:
        """Change the base's config for added tokens, and for tied matrices trained apart."""
        text = config.get_text_config()
        if embedding := self._whole.get(_EMBEDDING):
            text.vocab_size = embedding.shape[0]
        if self.names & {_EMBEDDING, _LM_HEAD}:
            config.tie_word_embeddings = text.tie_word_embeddings = False

    def applied(self, name: str, base: StoredTensor) -> StoredTensor:
        """Return one of the base's tensors as the adapter changes it."""
        base = self._whole.get(name, base)
        update = self._updates.get(name)
        if update is None:
            return base
        shape = (update.left.shape[0], update.right.shape[1])
        if shape != base.shape:
            raise StartupError(f"the adapter's {name} is {shape}, and its base's {base.shape}")
        if base.format == "FP8":
            return update.merged(base.convert("BF16"))
        if base.format not in FLOAT_FORMATS:
            raise StartupError("an adapter cannot be merged into a base that is quantised")
        return update.merged(base)

    def require(self, names: set[str]) -> None:
        """Refuse an adapter that changes any tensor but these."""
        if unknown := self.names - names:
            raise StartupError(f"the adapter changes {min(unknown)}, which its base does not have")

    def _update(self, module: str, parts: Mapping[str, StoredTensor]) -> _Update:
        is_embedding = "embedding_A" in parts
        down = parts.get("embedding_A" if is_embedding else "A")
        up = parts.get("embedding_B" if is_embedding else "B")
        if not (down and up and len(down.shape) == 2 and up.shape[1:] == down.shape[:1]):
            raise StartupError(f"the adapter's factors of {module} do not make a matrix")
        lengths = parts.get("magnitude_vector")
        rank = down.shape[0]
        if is_embedding or self._settings.get("fan_in_fan_out"):
            if lengths:
                raise StartupError(f"DoRA is supported for linear layers, and not for {module}")
            # The weight is stored transposed, and the transpose of up @ down is down.T @ up.T.
            up, down = down.transposed(), up.transposed()
        divisor = math.sqrt(rank) if self._settings.get("use_rslora") else rank
        return _Update(up, down, self._alpha(module) / divisor, lengths)

    def _alpha(self, module: str) -> Any:
        # PEFT's patterns do not see the prefix base_model.model.
        name = module.split(".", 2)[-1]
        for pattern, alpha in (self._settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return alpha
        return self._settings.get("lora_alpha", 8)


def read_settings(folder: Path) -> dict[str, Any]:
    """Read an adapter's config, and refuse one that cannot be merged."""
    path = folder / CONFIG
    settings: dict[str, Any] = read_json(path)
    unusable = [name for name, value in settings.items() if value and name not in _KNOWN_SETTINGS]
    if settings.get("peft_type") != "LORA":
        unusable.append("peft_type")
    if settings.get("init_lora_weights") not in _PLAIN_INITIALISATIONS:
        unusable.append("init_lora_weights")
    if unusable:
        raise StartupError(
            f"{path} sets {unusable[0]} to {settings.get(unusable[0])!r:.60}, which we cannot "
            "merge; serve the result of peft's merge_and_unload()"
        )
    if not (folder / WEIGHTS).is_file():
        raise StartupError(f"{folder} has {CONFIG} but no {WEIGHTS}")
    return settings


class AdaptedCheckpoint(Checkpoint):
    """A checkpoint with an adapter merged into its tensors."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        super().__init__(base.tensors)
        self._base = base
        self._adapter = adapter
        self._stored = {plain_name(name): name for name in base.tensors}
        self._asked: set[str] = set()

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        tensor = self._base.get(name, index)
        plain = plain_name(name)
        if index is not None:
            return tensor
        if tensor is None and plain == _LM_HEAD and self._adapter.names & {_EMBEDDING, _LM_HEAD}:
            # The base ties the two, and the adapter has trained them apart.
            tensor = self._base.get(self._stored.get(_EMBEDDING, name))
        if tensor is None:
            return None
        self._asked.add(plain)
        return self._adapter.applied(plain, tensor)

    def as_stored(self, name: str) -> StoredTensor | None:
        return self._base.as_stored(name)

    def input_order(self, name: str) -> NDArray[np.int32] | None:
        return self._base.input_order(name)

    def finish(self) -> None:
        self._base.finish()
        # What the decoder has not asked for is a vision tower's, or has no effect.
        self._adapter.require(self._asked | self._stored.keys())
