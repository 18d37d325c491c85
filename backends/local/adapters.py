"""Opens and loads an adapter that is served beside its base."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.chat.templates.template_file import read_template
from backends.contract.errors import StartupError
from backends.contract.memory import MemoryPlan, ModelPart
from backends.contract.sizes import format_size
from backends.models.adapting import AdapterTargets
from backends.models.generation_config import check_generation_config
from backends.models.source import templates_in
from backends.runtime.ledger import LEDGER
from backends.text.files import read_json
from backends.text.tokenizer import Tokenizer
from backends.weights.lora import CONFIG, WEIGHTS
from backends.weights.lora.adapter import open_adapter
from backends.weights.lora.factors import PackedAdapter, packed_bytes
from backends.weights.lora.update import Update
from backends.weights.open_files import OpenFiles

_VERSION_DIGITS = 16


@dataclass(frozen=True)
class AdapterSettings:
    """What training has saved beside an adapter. Its vocabulary is always the base's."""

    chat_template: str | dict[str, str] | None = None
    eos_token: str | None = None
    generation_config: Mapping[str, Any] = field(default_factory=dict)

    def applied(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return a tokenizer with this template and end token: the same one, if it has them."""
        base = tokenizer.pretrained
        template = self.chat_template or base.chat_template
        eos_token = self.eos_token or base.eos_token
        if (template, eos_token) == (base.chat_template, base.eos_token):
            return tokenizer
        adapted = copy.copy(tokenizer)
        adapted.pretrained = own = copy.copy(base)
        # The special tokens lie in one of these.
        for name, value in vars(base).items():
            if isinstance(value, dict):
                vars(own)[name] = dict(value)
        own.chat_template = template
        if eos_token != base.eos_token:
            adapted.eos_id = tokenizer.fast.token_to_id(eos_token)
            if adapted.eos_id is None:
                raise StartupError(f"the base lacks the adapter's end token {eos_token!r:.60}")
            own.eos_token = eos_token
        return adapted


@dataclass(frozen=True)
class LoadedAdapter:
    packed: PackedAdapter
    settings: AdapterSettings

    @property
    def version(self) -> str:
        return self.packed.digest.hex()[:_VERSION_DIGITS]


@dataclass(frozen=True)
class OpenedAdapter:
    """An adapter that fits its base, and whose factors are not read yet."""

    updates: Mapping[str, Update]
    settings: AdapterSettings = field(default_factory=AdapterSettings)

    @property
    def plan(self) -> MemoryPlan:
        return MemoryPlan((ModelPart("adapter", packed_bytes(self.updates), LEDGER),))

    def load(self) -> LoadedAdapter:
        size = packed_bytes(self.updates)
        if size > (free := LEDGER.free()):
            raise StartupError(
                f"the adapter does not fit: it needs {format_size(size)}, "
                f"and {format_size(free)} of memory is available"
            )
        return LoadedAdapter(PackedAdapter(self.updates), self.settings)


def open_beside(targets: AdapterTargets, path: Path) -> OpenedAdapter:
    """Open PEFT's folder or a GGUF file."""
    if path.is_file() and path.name in (CONFIG, WEIGHTS):
        raise StartupError(f"{path} is only a part of an adapter; name its folder")
    if path.is_file():
        from backends.weights.lora.gguf_adapter import read_gguf_adapter

        return OpenedAdapter(targets.of_gguf(read_gguf_adapter(path, OpenFiles())))
    return OpenedAdapter(targets.of_peft(open_adapter(path, OpenFiles())), _settings_in(path))


def _settings_in(folder: Path) -> AdapterSettings:
    tokenizer_path = folder / "tokenizer_config.json"
    tokenizer = read_json(tokenizer_path)
    template = None
    if (folder / "chat_template.jinja").is_file():
        template = templates_in(folder)
    elif tokenizer.get("chat_template"):
        template = read_template(str(tokenizer_path))
    eos_token = tokenizer.get("eos_token")
    if isinstance(eos_token, dict):
        eos_token = eos_token.get("content")
    if not isinstance(eos_token, str | None):
        raise StartupError(f"in {tokenizer_path}, eos_token is no text")
    generation_config = read_json(folder / "generation_config.json")
    check_generation_config(generation_config)
    return AdapterSettings(template, eos_token, generation_config)
