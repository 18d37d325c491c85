"""The models that Ollama keeps. Nothing here writes to its folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from backends.contract.errors import StartupError
from backends.contract.sampling import REPEAT_LAST_N
from backends.text.files import read_json, read_text
from backends.weights.modelfile import Modelfile
from backends.weights.stored import StoredModel

STORE = "Ollama"
# Of a user, and of the service that Ollama's installer sets up on Linux.
_FOLDERS = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
# The newer tree comes first. Beside it, the older one is kept only for a downgrade.
_TREES = ("manifests-v2", "manifests")
_DEFAULT_PREFIX = re.compile(r"^(ollama\.com|registry\.ollama\.ai)/(library/)?")
_LAYER = "application/vnd.ollama.image."
_USED_LAYERS = {"model", "params", "system", "template", "messages"}
# Without them a model takes no pictures, or drafts less, but answers a text alike.
_SPARE_LAYERS = {"license", "projector", "draft"}
# A list of manifests has one for each of Ollama's runners. These two have GGUF files.
_RUNNERS = ("llamacpp", "ggml")
# Ollama sends these with every request, so those of the GGUF file never apply.
_SAMPLING_DEFAULTS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "repeat_last_n": REPEAT_LAST_N,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


def manifests() -> dict[str, Path]:
    """Return the path of each model's manifest, by the name that `ollama list` shows."""
    given = os.environ.get("OLLAMA_MODELS")
    folders = (given,) if given else _FOLDERS
    by_name: dict[str, Path] = {}
    for folder in folders:
        for tree in _TREES:
            root = Path(folder).expanduser() / tree
            with suppress(PermissionError):
                # A manifest is TREE/HOST/NAMESPACE/MODEL/TAG.
                for path in sorted(filter(Path.is_file, root.glob("*/*/*/[!.]*"))):
                    name = unquote(f"{path.parent.relative_to(root)}:{path.name}")
                    by_name.setdefault(_DEFAULT_PREFIX.sub("", name), path)
    return by_name


def ollama_models() -> Iterator[StoredModel]:
    for name, path in manifests().items():
        size = 0
        with suppress(StartupError, OSError):  # Opening it will tell what is wrong.
            size = sum(blob.stat().st_size for _, blob in _Manifest(path).layers)
        yield StoredModel(name, STORE, size, path.lstat().st_mtime)


def find_manifest(name: str) -> Path | None:
    known = {listed.lower(): path for listed, path in manifests().items()}
    return known.get(name.lower()) or known.get(f"{name.lower()}:latest")


def read_manifest(name: str, path: Path) -> tuple[Path, Modelfile]:
    """Return a model's GGUF file, and the settings that it has in Ollama."""
    manifest = _Manifest(path)
    kinds = [kind for kind, _ in manifest.layers]
    if "tensor" in kinds:
        raise StartupError(f"Ollama's {name} has weights for its MLX runner only, and no GGUF file")
    if others := sorted(set(kinds) - _USED_LAYERS - _SPARE_LAYERS):
        raise StartupError(f"Ollama's {name} has a layer that we cannot use: {others[0]}")
    if "model" not in kinds:
        raise StartupError(f"Ollama's {name} has no weights on this machine")
    if kinds.count("model") > 1:
        raise StartupError(f"Ollama's {name} is split into several files, which we cannot join")
    blobs = {kind: blob for kind, blob in manifest.layers if kind in _USED_LAYERS}
    for blob in blobs.values():
        if not blob.is_file():
            raise StartupError(f"Ollama's {name} lacks its file {blob}")
    parameters = read_json(blobs["params"]) if "params" in blobs else {}
    modelfile = Modelfile(
        parameters=_SAMPLING_DEFAULTS | parameters,
        system_prompt=read_text(blobs["system"]) if "system" in blobs else None,
        messages=read_json(blobs["messages"], tuple) if "messages" in blobs else (),
        template=read_text(blobs["template"]) if "template" in blobs else None,
        may_be_a_translation=True,
        renderer=manifest.renderer,
    )
    return blobs["model"], modelfile


def projector_layers(path: Path) -> tuple[Path, ...]:
    """Return a model's mmproj files."""
    return tuple(blob for kind, blob in _Manifest(path).layers if kind == "projector")


class _Manifest:
    """One model's files. Of a list of manifests, it is the one that suits us best."""

    def __init__(self, path: Path) -> None:
        # The folder blobs/ lies beside the trees of manifests.
        self._blobs = path.parents[4] / "blobs"
        try:
            document = read_json(path)
            if "manifests" in document:
                document = self._best_of(document["manifests"])
            # Other layers are manifests, which keep an older Ollama from deleting their files.
            self.layers = [
                (layer["mediaType"].removeprefix(_LAYER), self._blob(layer))
                for layer in document["layers"] or ()
                if layer["mediaType"].startswith(_LAYER)
            ]
            config = read_json(self._blob(document["config"])) if document.get("config") else {}
        except (LookupError, TypeError, AttributeError) as error:
            raise StartupError(f"{path} is not a manifest with layers") from error
        self.renderer: str | None = config.get("renderer") or None

    def _best_of(self, children: list[dict[str, Any]]) -> dict[str, Any]:
        """Choose among the children that have been pulled. Each is given whole, or by digest."""
        pulled = {}
        for child in children:
            manifest = child if child.get("layers") else read_json(self._blob(child))
            if manifest:
                pulled[child.get("runner", "").lower()] = manifest
        for runner in (*_RUNNERS, *pulled):
            if runner in pulled:
                return pulled[runner]
        return {"layers": []}

    def _blob(self, reference: dict[str, Any]) -> Path:
        return self._blobs / re.sub(r"\W", "-", reference["digest"])
