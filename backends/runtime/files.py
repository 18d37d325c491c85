"""Finds the files that the `model` setting names, downloading them if need be."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError
from backends.runtime.options import LocalOptions
from backends.text.files import read_json
from backends.weights import lora
from backends.weights.aliases import Alias, find_alias
from backends.weights.hub import locate
from backends.weights.lora.settings import read_settings
from backends.weights.modelfile import Modelfile
from backends.weights.ollama_store import find_manifest, projector_layers, read_manifest
from backends.weights.open_files import OpenFiles
from backends.weights.projector_files import NONE, ProjectorFiles, projectors_beside
from backends.weights.short_names import short_names
from backends.weights.snapshots import IncompleteModelError, MissingModelError
from backends.weights.store import stored_models, suggestion

_SNAPSHOT = re.compile(r"/models--[^/]+/snapshots/([0-9a-f]{40})(/|$)")


@dataclass(frozen=True)
class ModelFiles:
    # A folder in transformers' layout, or a GGUF file.
    weights: Path
    adapter: Path | None = None
    modelfile: Modelfile | None = None
    # A folder whose weights replace those in `weights`.
    updated: Path | None = None
    # None if the model is to take only text.
    projectors: ProjectorFiles | None = field(default_factory=ProjectorFiles)
    # The digest and the loader both read the weights through these.
    opened: OpenFiles = field(default_factory=OpenFiles, compare=False)

    @property
    def sources(self) -> tuple[Path | None, ...]:
        """The paths that decide the decoder's weights."""
        return self.weights, self.adapter, self.updated

    @property
    def revision(self) -> str | None:
        """The commit of the weights, if they lie in the hub's cache."""
        commit = _SNAPSHOT.search((self.updated or self.weights).as_posix())
        return commit[1] if commit else None

    @property
    def as_settings(self) -> dict[str, Any]:
        """The settings with which another process finds the very same weights."""
        base = str(self.weights) if self.adapter else None
        return {"model": str(self.adapter or self.weights), "base_model": base, "revision": None}


def find_files(options: LocalOptions) -> ModelFiles:
    """Find a model as a path, an alias, one of Ollama's, a short name or a hub name, in turn."""
    alias = find_alias(options.model) if _may_be_stored(options) else None
    files = files_of_alias(alias, options) if alias else _files_of_model(options)
    if options.updated_weights:
        files = replace(files, updated=Path(options.updated_weights))
    return _with_named_projector(files, options.mmproj) if options.mmproj else files


def files_of_alias(alias: Alias, options: LocalOptions) -> ModelFiles:
    base_model = alias.model if alias.adapter else None
    model = alias.adapter or alias.model
    files = _files_of_model(replace(options, model=model, base_model=base_model))
    if alias.projector:
        files = replace(files, projectors=ProjectorFiles((Path(alias.projector),)))
    return replace(files, modelfile=alias.modelfile.over(files.modelfile))


def _with_named_projector(files: ModelFiles, name: str) -> ModelFiles:
    if name.lower() == NONE:
        return replace(files, projectors=None)
    if not files.weights.is_file():
        raise StartupError(f"mmproj is for a GGUF model, and {files.weights} is none")
    path = Path(name).expanduser()
    if not path.is_file():
        raise StartupError(f"mmproj must be a file or {NONE}, and there is no file {name}")
    return replace(files, projectors=ProjectorFiles((path,), is_named=True))


def _may_be_stored(options: LocalOptions) -> bool:
    """Tell whether the model could be an alias or one of Ollama's."""
    is_path = Path(options.model).expanduser().exists()
    return not (is_path or options.revision or options.base_model)


def _files_of_model(options: LocalOptions) -> ModelFiles:
    name = options.model
    manifest = find_manifest(name) if _may_be_stored(options) else None
    if manifest:
        weights, modelfile = read_manifest(name, manifest)
        projectors = ProjectorFiles(projector_layers(manifest))
        return ModelFiles(weights, modelfile=modelfile, projectors=projectors)
    path = _locate(name, options.revision, options)
    if not (path / lora.CONFIG).exists():
        if options.base_model:
            raise StartupError(f"base_model is for an adapter, and {name} has no {lora.CONFIG}")
        beside = projectors_beside(path) if path.is_file() else ()
        return ModelFiles(path, projectors=ProjectorFiles(beside))
    return ModelFiles(_find_base(path, options), adapter=path)


def _find_base(adapter: Path, options: LocalOptions) -> Path:
    """Return the folder of the model to which an adapter applies."""
    settings = read_settings(adapter)
    if options.base_model:
        name = options.base_model
        revision = None
    elif any(adapter.glob("model*.safetensors")):
        return adapter
    else:
        name = str(settings.get("base_model_name_or_path"))
        revision = settings.get("revision")
    check = partial(_refuse_bitsandbytes, name)
    try:
        base = _locate(name, revision, options, check)
    except MissingModelError as error:
        raise StartupError(f"the adapter needs --base-model: {error}") from error
    is_another_adapter = base != adapter and (base / lora.CONFIG).exists()
    if base.is_file() or is_another_adapter:
        raise StartupError(f"an adapter's base must be plain safetensors, unlike {name}")
    if base != adapter:
        check(base)
    return base


def _refuse_bitsandbytes(name: str, base: Path) -> None:
    """Refuse the base that an adapter from QLoRA names. It fits the unquantised model too."""
    settings = read_json(base / "config.json").get("quantization_config")
    if not isinstance(settings, dict):
        return
    # Older configs name no method.
    is_loaded_in_bits = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    if settings.get("quant_method") != "bitsandbytes" and not is_loaded_in_bits:
        return
    original = re.sub(r"(-unsloth)?-bnb-[48]bit$", "", name)
    guess = f", probably {original}" if original != name else ""
    raise StartupError(
        f"the adapter's base {name} is quantised with bitsandbytes; "
        f"name the unquantised one with --base-model{guess}"
    )


def _locate(
    name: str,
    revision: str | None,
    options: LocalOptions,
    check: Callable[[Path], None] | None = None,
) -> Path:
    try:
        return locate(
            name,
            trust_remote_code=options.trust_remote_code,
            revision=revision,
            download=options.download,
            with_projector=not options.mmproj,
            check=check,
        )
    except IncompleteModelError:
        raise
    except MissingModelError as error:
        hint = suggestion(name, [*short_names(), *(model.name for model in stored_models())])
        raise MissingModelError(f"{str(error).rstrip('.')}{hint}") from error
