"""Finds a model's files by its path or its name, and downloads them from the hub if need be."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

from backends.contract.errors import StartupError
from backends.weights import lora
from backends.weights.gguf_names import (
    NO_MODEL,
    GgufModel,
    gguf_models,
    model_ending_in,
    model_named,
    usual_model,
)
from backends.weights.projector_files import projectors_for
from backends.weights.short_names import short_name
from backends.weights.snapshots import (
    DownloadProgress,
    IncompleteModelError,
    MissingModelError,
    NoSuchRevisionError,
    RemoteSnapshot,
    Snapshot,
)
from backends.weights.weight_files import (
    LEADING_FILES,
    SINGLE_FILES,
    listed_modules,
    weight_names,
    weighted_modules,
)

log = logging.getLogger("tidemill.model")

_DESCRIPTIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_TEMPLATE_FOLDER = "additional_chat_templates"
_HUB_ADDRESS = re.compile(r"^(https?://)?(hf\.co|huggingface\.co)/", re.IGNORECASE)
# How long to wait for the hub's first answer: if there is a copy to fall back on, and if not.
_SECONDS_WITH_A_COPY = 3
_SECONDS_WITHOUT = 30
# Of a model, and of an adapter.
DESCRIBING_FILES = ("config.json", lora.CONFIG)
# A repository with one of these is more than a holder of GGUF files.
CHECKPOINT_FILES = (*LEADING_FILES, lora.WEIGHTS)


def without_address(model: str) -> str:
    """Return a model's name without a leading https://huggingface.co/."""
    return _HUB_ADDRESS.sub("", model)


def hub_name(model: str) -> str:
    """Return the owner/repo, with any :TYPE, that a short name or an address stands for."""
    known = short_name(model)
    return known.repository if known else without_address(model)


def locate(
    model: str,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
    download: bool = True,
    with_projector: bool = True,
    check: Callable[[Path], None] | None = None,
) -> Path:
    """Return a model's folder, in transformers' or PEFT's layout, or its GGUF file.

    `check` sees the folder of a model on the hub with its configs, before any weights are fetched.
    """
    path = Path(model).expanduser()
    if not path.exists():
        return locate_on_hub(
            model,
            trust_remote_code=trust_remote_code,
            revision=revision,
            download=download,
            with_projector=with_projector,
            check=check,
        )
    if revision:
        raise StartupError(f"revision is for a model on the hub, and {model} is a local path")
    is_described = any((path / name).exists() for name in DESCRIBING_FILES)
    return path if path.is_file() or is_described else _gguf_in(path)


def locate_on_hub(
    model: str,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
    download: bool = True,
    with_projector: bool = True,
    progress: DownloadProgress | None = None,
    check: Callable[[Path], None] | None = None,
) -> Path:
    """Return a model's folder or GGUF file in the cache. With `download`, bring it up to date."""
    from huggingface_hub import constants

    name = hub_name(model)
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or name.lower().endswith(".gguf"):
        raise MissingModelError(f"the model {model!r} does not exist")
    repository, _, tag = name.partition(":")
    if tag and not re.fullmatch(r"[\w.-]+", tag):
        raise StartupError(f"{tag!r} is not a GGUF type such as Q4_K_M")
    fetch = partial(
        _fetch_model,
        tag=tag,
        with_code=trust_remote_code,
        with_projector=with_projector,
        check=check,
    )
    try:
        copy = fetch(Snapshot.cached(repository, revision))
    except MissingModelError:
        if not download:
            raise
        seconds = max(_SECONDS_WITHOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        return fetch(RemoteSnapshot(repository, revision, seconds, progress))
    if not download or constants.HF_HUB_OFFLINE:
        return copy
    try:
        newest = RemoteSnapshot(repository, revision, _SECONDS_WITH_A_COPY, progress)
    except NoSuchRevisionError:
        raise
    except MissingModelError as error:
        log.warning("Using the cached %s, since the hub failed: %s", repository, error.__cause__)
        return copy
    return fetch(newest)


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


def _fetch_model(
    snapshot: Snapshot,
    tag: str,
    *,
    with_code: bool,
    with_projector: bool,
    check: Callable[[Path], None] | None,
) -> Path:
    has_checkpoint = any(name in snapshot.paths for name in CHECKPOINT_FILES)
    models = gguf_models(snapshot.paths)
    if tag or (models and not has_checkpoint):
        return _fetch_gguf(snapshot, _chosen(snapshot.repository, tag, models), with_projector)
    if not has_checkpoint and not isinstance(snapshot, RemoteSnapshot):
        raise IncompleteModelError(snapshot.repository, "its weights")
    if not has_checkpoint:
        formats = "safetensors, pytorch_model.bin or GGUF"
        raise MissingModelError(f"{snapshot.repository} has no weights that we read: {formats}")
    if not any(name in snapshot.paths for name in DESCRIBING_FILES):
        raise MissingModelError(f"{snapshot.repository} has no config.json")
    endings = (*_DESCRIPTIONS, ".py") if with_code else _DESCRIPTIONS
    snapshot.fetch([path for path in snapshot.paths if _is_description(path, endings)])
    if check:
        check(snapshot.folder)
    # Those files name the others.
    modules = [f"{module}/config.json" for _, module in listed_modules(snapshot.folder)]
    for module in weighted_modules(snapshot.folder):
        in_module = [name for name in SINGLE_FILES if f"{module}/{name}" in snapshot.paths]
        if not in_module:
            raise IncompleteModelError(snapshot.repository, f"the weights of {module}")
        modules.append(f"{module}/{in_module[0]}")
    optional = [path for path in (*modules, lora.WEIGHTS) if path in snapshot.paths]
    snapshot.fetch([*weight_names(snapshot.folder, snapshot.paths), *optional])
    return snapshot.folder


def _is_description(path: str, endings: tuple[str, ...]) -> bool:
    return path.endswith(endings) and str(PurePosixPath(path).parent) in (".", _TEMPLATE_FOLDER)


def _chosen(repository: str, tag: str, models: list[GgufModel]) -> GgufModel:
    model = model_named(tag, models) or model_ending_in(tag, models) if tag else usual_model(models)
    if model is None:
        others = ", ".join(sorted(other.tag for other in models)) or "none"
        wanted = f"the type {tag}" if tag else f"a usual type, so name one, as {repository}:TYPE"
        raise MissingModelError(f"{repository} has no GGUF file of {wanted}; it has {others}")
    return model


def _fetch_gguf(snapshot: Snapshot, model: GgufModel, with_projector: bool) -> Path:
    projectors = projectors_for(model.files[0], snapshot.paths) if with_projector else []
    try:
        snapshot.fetch([*model.all_parts, *projectors[:1]])
    except MissingModelError as error:
        if not snapshot.can_do_with(model.all_parts):
            raise
        log.warning("%s has not been downloaded: %s", projectors[0], error.__cause__)
    return snapshot.folder / model.all_parts[0]
