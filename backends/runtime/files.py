"""Finds the files that the `model` setting names, downloading them if need be."""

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
        """The settings with which another process finds the very same weights."""
        base = str(self.weights) if self.adapter else None
        return {"model": str(self.adapter or self.weights), "base_model": base, "revision": None}


def find_files(options: LocalOptions) -> ModelFiles:
    name = options.model
    is_path = Path(name).expanduser().exists()
    if not (is_path or options.revision or options.base_model):
        manifest = find_manifest(name)
        if manifest:
            ollama = read_manifest(name, manifest)
            return ModelFiles(ollama.weights, ollama=ollama)
    path = _locate(name, options.revision, options)
    if not (path / lora.CONFIG).exists():
        if options.base_model:
            raise StartupError(f"base_model is for an adapter, and {name} has no {lora.CONFIG}")
        return ModelFiles(path)
    return ModelFiles(_find_base(path, options), adapter=path)


def _find_base(adapter: Path, options: LocalOptions) -> Path:
    """Return the folder of the model to which an adapter applies."""
    settings = lora.read_settings(adapter)
    if options.base_model:
        name = options.base_model
        revision = None
    elif any(adapter.glob("model*.safetensors")):
        return adapter
    else:
        name = str(settings.get("base_model_name_or_path"))
        revision = settings.get("revision")
    try:
        base = _locate(name, revision, options)
    except MissingModelError as error:
        raise StartupError(f"the adapter needs --base-model: {error}") from error
    is_another_adapter = base != adapter and (base / lora.CONFIG).exists()
    if base.is_file() or is_another_adapter:
        raise StartupError(f"an adapter's base must be plain safetensors, unlike {name}")
    return base


def _locate(name: str, revision: str | None, options: LocalOptions) -> Path:
    try:
        return locate(
            name,
            trust_remote_code=options.trust_remote_code,
            revision=revision,
            download=options.download,
        )
    except MissingModelError as error:
        hint = suggestion(name, [model.name for model in stored_models()])
        raise MissingModelError(f"{str(error).rstrip('.')}{hint}") from error
