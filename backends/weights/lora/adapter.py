"""Sorts an adapter's tensors by what they change in its base."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError
from backends.weights.formats import FLOAT_FORMATS
from backends.weights.lora import WEIGHTS
from backends.weights.lora.names import EMBEDDING, LM_HEAD, plain_name
from backends.weights.lora.settings import read_settings
from backends.weights.lora.update import Update
from backends.weights.open_files import OpenFiles
from backends.weights.safetensors import tensors_in
from backends.weights.tensors import StoredTensor

_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


class Adapter:
    """An adapter's updates and its whole tensors, each by its `plain_name`."""

    def __init__(
        self, settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor], folder: Path | None
    ) -> None:
        self.folder = folder
        self.settings = settings
        self.whole: dict[str, StoredTensor] = {}
        factors = defaultdict[str, dict[str, StoredTensor]](dict)
        for name, tensor in tensors.items():
            if tensor.format not in FLOAT_FORMATS:
                raise StartupError(f"the adapter's {name} is stored as {tensor.format}")
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
            else:
                self.whole[plain_name(name)] = tensor
        self.updates = {
            plain_name(f"{module}.weight"): self._update(module, parts)
            for module, parts in factors.items()
        }
        self.names = {*self.whole, *self.updates}

    def adjust(self, config: Any) -> None:
        """Change the base's config for added tokens, and for tied matrices trained apart."""
        text = config.get_text_config()
        if embedding := self.whole.get(EMBEDDING):
            text.vocab_size = embedding.shape[0]
        if self.names & {EMBEDDING, LM_HEAD}:
            config.tie_word_embeddings = text.tie_word_embeddings = False

    def applied(self, name: str, base: StoredTensor) -> StoredTensor:
        """Return one of the base's tensors as the adapter changes it."""
        base = self.whole.get(name, base)
        update = self.updates.get(name)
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

    def _update(self, module: str, parts: Mapping[str, StoredTensor]) -> Update:
        is_embedding = "embedding_A" in parts
        down = parts.get("embedding_A" if is_embedding else "A")
        up = parts.get("embedding_B" if is_embedding else "B")
        if not (down and up and len(down.shape) == 2 and up.shape[1:] == down.shape[:1]):
            raise StartupError(f"the adapter's factors of {module} do not make a matrix")
        lengths = parts.get("magnitude_vector")
        rank = down.shape[0]
        if is_embedding or self.settings.get("fan_in_fan_out"):
            if lengths:
                raise StartupError(f"DoRA is supported for linear layers, and not for {module}")
            # The weight is stored transposed, and the transpose of up @ down is down.T @ up.T.
            up, down = down.transposed(), up.transposed()
        divisor = math.sqrt(rank) if self.settings.get("use_rslora") else rank
        return Update(up, down, self._alpha(module) / divisor, lengths)

    def _alpha(self, module: str) -> Any:
        # PEFT's patterns do not see the prefix base_model.model.
        name = module.split(".", 2)[-1]
        for pattern, alpha in (self.settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return alpha
        return self.settings.get("lora_alpha", 8)


def open_adapter(folder: Path, opened: OpenFiles) -> Adapter:
    """Open a folder that PEFT has saved. Its tensors are read later."""
    settings = read_settings(folder)
    return Adapter(settings, tensors_in(opened.at(folder / WEIGHTS)), folder)
