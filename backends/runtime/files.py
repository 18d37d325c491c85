"""From the `model` setting to files on this machine."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError
from backends.runtime.options import LocalOptions
from backends.weights import lora
from backends.weights.hub import MissingModelError, locate
from backends.weights.ollama_store import OllamaModel, find_manifest, read_manifest
from backends.weights.open_files import OpenFiles
from backends.weights.store import stored_models, suggestion


@dataclass(frozen=True)
class ModelFiles:
    # A folder in transformers' layout, or a GGUF file.
    weights: Path
    adapter: Path | None = None
    ollama: OllamaModel | None = None
    # The digest and the loader both read the weights through these.
    opened: OpenFiles = field(default_factory=OpenFiles, compare=False)

    @property
    def as_settings(self) -> dict[str, Any]:
        """With these, another process finds the very same weights."""
        base = str(self.weights) if self.adapter else None
        return {"model": str(self.adapter or self.weights), "base_model": base, "revision": None}


def find_files(options: LocalOptions) -> ModelFiles:
    name, is_path = options.model, Path(options.model).expanduser().exists()
    if not (is_path or options.revision or options.base_model) and (found := find_manifest(name)):
        ollama = read_manifest(name, found)
        return ModelFiles(ollama.weights, ollama=ollama)
    path = _locate(name, options.revision, options)
    if not (path / lora.CONFIG).exists():
        if options.base_model:
            raise StartupError(f"base_model is for an adapter, and {name} has no {lora.CONFIG}")
        return ModelFiles(path)
    return ModelFiles(_base_of(path, options), adapter=path)


def _base_of(adapter: Path, options: LocalOptions) -> Path:
    settings = lora.read_settings(adapter)
    if not options.base_model and any(adapter.glob("model*.safetensors")):
        return adapter
    name = options.base_model or str(settings.get("base_model_name_or_path"))
    try:
        base = _locate(name, None if options.base_model else settings.get("revision"), options)
    except MissingModelError as error:
        raise StartupError(f"the adapter needs --base-model: {error}") from error
    if base.is_file() or (base != adapter and (base / lora.CONFIG).exists()):
        raise StartupError(f"an adapter's base must be plain safetensors, unlike {name}")
    return base


def _locate(name: str, revision: str | None, options: LocalOptions) -> Path:
    trusted, download = options.trust_remote_code, options.download
    try:
        return locate(name, trust_remote_code=trusted, revision=revision, download=download)
    except MissingModelError as error:
        hint = suggestion(name, [each.name for each in stored_models()])
        raise MissingModelError(f"{str(error).rstrip('.')}{hint}") from error
