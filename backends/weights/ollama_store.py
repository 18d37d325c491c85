"""The models that Ollama keeps. Nothing here writes to its folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError
from backends.text.files import read_json, read_text
from backends.weights.stored import StoredModel

STORE = "Ollama"
# Of a user, and of the service that Ollama's installer sets up on Linux.
_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_DEFAULT_PREFIXES = ("registry.ollama.ai/library/", "registry.ollama.ai/")
_LAYER = "application/vnd.ollama.image."
# We render the GGUF file's own template, and serve the text of a model that has a projector.
_UNDERSTOOD = {"model", "params", "system", "template", "license", "projector"}


@dataclass(frozen=True)
class OllamaModel:
    weights: Path
    parameters: dict[str, Any]
    system_prompt: str
    # In Go's language. None if Ollama uses none.
    template: str | None = None


def manifests() -> dict[str, Path]:
    """Return the path of each model's manifest, by the name that `ollama list` shows."""
    given = os.environ.get("OLLAMA_MODELS")
    folders = (given,) if given else _FOLDERS
    by_name: dict[str, Path] = {}
    for folder in folders:
        root = Path(folder).expanduser() / "manifests"
        with suppress(PermissionError):
            # A manifest is manifests/HOST/NAMESPACE/MODEL/TAG.
            for path in sorted(filter(Path.is_file, root.glob("*/*/*/[!.]*"))):
                name = f"{path.parent.relative_to(root)}:{path.name}"
                for prefix in _DEFAULT_PREFIXES:
                    name = name.removeprefix(prefix)
                by_name.setdefault(name, path)
    return by_name


def ollama_models() -> Iterator[StoredModel]:
    for name, manifest in manifests().items():
        size = 0
        with suppress(StartupError, OSError):  # Opening it will tell what is wrong.
            size = sum(blob.stat().st_size for _, blob in _layers(manifest))
        yield StoredModel(name, STORE, size, manifest.stat().st_mtime)


def find_manifest(name: str) -> Path | None:
    known = {listed.lower(): path for listed, path in manifests().items()}
    return known.get(name.lower()) or known.get(f"{name.lower()}:latest")


def read_manifest(name: str, manifest: Path) -> OllamaModel:
    blobs = dict(_layers(manifest))
    if others := sorted(blobs.keys() - _UNDERSTOOD):
        raise StartupError(f"Ollama's {name} has a layer that we cannot use: {others[0]}")
    if "model" not in blobs:
        raise StartupError(f"Ollama's {name} has no weights on this machine")
    for blob in blobs.values():
        if not blob.is_file():
            raise StartupError(f"Ollama's {name} lacks its file {blob}")
    uses_template = "template" in blobs and not _has_renderer(manifest)
    return OllamaModel(
        blobs["model"],
        read_json(blobs["params"]) if "params" in blobs else {},
        read_text(blobs["system"]) if "system" in blobs else "",
        read_text(blobs["template"]) if uses_template else None,
    )


def _has_renderer(manifest: Path) -> bool:
    """Whether Ollama writes this model's prompts with built-in code, whatever its template."""
    config = read_json(manifest).get("config")
    if not (isinstance(config, dict) and isinstance(config.get("digest"), str)):
        return False
    return bool(read_json(_blob(manifest, config["digest"])).get("renderer"))


def _blob(manifest: Path, digest: str) -> Path:
    # The folder blobs/ lies beside manifests/.
    return manifest.parents[4] / "blobs" / re.sub(r"\W", "-", digest)


def _layers(manifest: Path) -> list[tuple[str, Path]]:
    """Return the kind and the file of each layer in a manifest."""
    try:
        return [
            (layer["mediaType"].removeprefix(_LAYER), _blob(manifest, layer["digest"]))
            for layer in read_json(manifest)["layers"] or ()
        ]
    except (LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{manifest} is not a manifest with layers") from error
