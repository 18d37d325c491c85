"""Finds a model's files by its name, and downloads them from the hub if need be."""

from __future__ import annotations

import glob
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError, one_line
from backends.text.files import read_json
from backends.weights import lora
from backends.weights.gguf_names import (
    NO_MODEL,
    GgufModel,
    gguf_models,
    model_ending_in,
    model_named,
)

_DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# All but additional_chat_templates. In these patterns a star matches slashes too.
_OTHER_FOLDERS = ["[!a]*/*", "a[!d]*/*", "ad[!d]*/*", "*/*.json", "*/*.txt", "*/*.model"]
_HUB_ADDRESS = re.compile(r"^(https?://)?(hf\.co|huggingface\.co)/", re.IGNORECASE)
# Of a model, and of an adapter.
DESCRIBING_FILES = ("config.json", lora.CONFIG)


class MissingModelError(StartupError):
    pass


def without_address(model: str) -> str:
    """Return a model's name without a leading https://huggingface.co/."""
    return _HUB_ADDRESS.sub("", model)


def locate(
    model: str,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
    download: bool = True,
) -> Path:
    """Return a model's folder, in transformers' or PEFT's layout, or its GGUF file."""
    path = Path(model).expanduser()
    if path.exists():
        if revision:
            raise StartupError(f"revision is for a model on the hub, and {model} is a local path")
        return path if path.is_file() or _is_described(path) else _gguf_in(path)
    name = without_address(model)
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or name.lower().endswith(".gguf"):
        raise MissingModelError(f"the model {model!r} does not exist")
    repository, _, quantisation = name.partition(":")
    if quantisation:
        return _locate_gguf(repository, revision, quantisation, download=download)
    fetch = partial(_download if download else _cached, repository, revision)
    code = ["*.py"] if trust_remote_code else []
    folder = fetch([*_DESCRIPTIONS, *code, "model*.safetensors", lora.WEIGHTS], _OTHER_FOLDERS)
    if not _is_described(folder):
        raise MissingModelError(f"{name} has no config.json; for GGUF, name a type: {name}:Q4_K_M")
    modules = [module for module in module_folders(folder).values() if module]
    if modules:
        fetch([f"{module}/config.json" for module in modules], [])
    if any(folder.glob("model*.safetensors")) or (folder / lora.CONFIG).exists():
        return folder
    return fetch(["pytorch_model*.bin"], ["*/*"])


def _is_described(folder: Path) -> bool:
    return any((folder / name).exists() for name in DESCRIBING_FILES)


def module_folders(folder: Path) -> dict[str, str]:
    """Return the folders of a sentence-transformers model's modules, by their class names."""
    path = folder / "modules.json"
    try:
        modules = read_json(path, list)
        return {module["type"].rpartition(".")[2]: str(module["path"]) for module in modules}
    except (LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} must list modules, each with a type and a path") from error


def _gguf_in(folder: Path) -> Path:
    """Return the one GGUF model in a folder, or the folder itself if it has none."""
    names = sorted(
        path.name
        for path in folder.iterdir()
        if path.suffix.lower() == ".gguf" and not NO_MODEL.search(path.name)
    )
    if len(names) > 1:
        raise StartupError(f"{folder} has several GGUF models; name one of {', '.join(names)}")
    return folder / names[0] if names else folder


def _locate_gguf(repository: str, revision: str | None, tag: str, *, download: bool) -> Path:
    if not re.fullmatch(r"[\w.-]+", tag):
        raise StartupError(f"{tag!r} is not a GGUF type such as Q4_K_M")
    if not download:
        return _cached_gguf(repository, revision, tag)
    from huggingface_hub import list_repo_files

    try:
        paths = list_repo_files(repository, revision=revision)
    except Exception as error:
        # Without the hub, what was downloaded earlier still serves.
        with suppress(MissingModelError):
            return _cached_gguf(repository, revision, tag)
        raise _not_supplied(repository, error) from error
    files = _choose_gguf(repository, tag, paths).files
    return _download(repository, revision, [glob.escape(file) for file in files], []) / files[0]


def _cached_gguf(repository: str, revision: str | None, tag: str) -> Path:
    folder = _cached(repository, revision)
    paths = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return folder / _choose_gguf(repository, tag, paths).files[0]


def _choose_gguf(repository: str, tag: str, paths: list[str]) -> GgufModel:
    models = gguf_models(paths)
    model = model_named(tag, models) or model_ending_in(tag, models)
    if model is None:
        others = ", ".join(sorted(other.tag for other in models)) or "none"
        raise MissingModelError(f"{repository} has no GGUF file of the type {tag}; it has {others}")
    return model


def _not_supplied(repository: str, error: Exception) -> MissingModelError:
    return MissingModelError(
        f"the model {repository!r} is no local path, and the hub did not supply it "
        f"(a gated one needs HF_TOKEN): {one_line(error)[:300]}"
    )


def _download(
    repository: str, revision: str | None, wanted: list[str], unwanted: list[str]
) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
            )
        )
    except Exception as error:
        raise _not_supplied(repository, error) from error


def _cached(repository: str, revision: str | None, *_: list[str]) -> Path:
    """Return a repository's folder in the cache. It takes the arguments of `_download`."""
    from huggingface_hub import snapshot_download

    try:
        # Asking for no file, since other programs download other sets of them than we do.
        how: dict[str, Any] = {"allow_patterns": [], "local_files_only": True}
        return Path(snapshot_download(repository, revision=revision, **how))
    except (OSError, ValueError) as error:
        raise MissingModelError(
            f"the model {repository!r} is not on this machine; get it with tidemill pull"
        ) from error
