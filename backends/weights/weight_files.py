"""Which of a model's files hold its weights."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path

from backends.contract.errors import StartupError, one_line
from backends.text.files import read_json
from backends.weights.gguf_names import part_names

# The best format first. Each is one file, or shards that an index names.
SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")
_INDEX_ENDING = ".index.json"
LEADING_FILES = tuple(name + ending for name in SINGLE_FILES for ending in ("", _INDEX_ENDING))


def weight_files(model: Path) -> list[Path]:
    """Return the weight files of a folder or of a GGUF model, also those that are missing."""
    if model.is_file():
        return [model.with_name(name) for name in part_names(model.name)]
    present = [name for name in LEADING_FILES if (model / name).exists()]
    return [model / name for name in weight_names(model, present)]


def weight_names(folder: Path, available: Container[str]) -> list[str]:
    """Choose among a model's `available` files. Any index must be in its folder."""
    for name in LEADING_FILES:
        if name in available:
            return _shard_names(folder / name) if name.endswith(_INDEX_ENDING) else [name]
    return []


def listed_modules(folder: Path) -> list[tuple[str, str]]:
    """Return the class and the folder of each module of a sentence-transformers model."""
    path = folder / "modules.json"
    try:
        modules = read_json(path, list)
        return [(module["type"].rpartition(".")[2], str(module["path"])) for module in modules]
    except (LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} must list modules, each with a type and a path") from error


def weighted_modules(model: Path) -> list[str]:
    """Return the folders of the modules that have weights of their own."""
    modules = listed_modules(model) if model.is_dir() else []
    return [folder for kind, folder in modules if kind == "Dense"]


def all_weight_files(model: Path) -> list[Path]:
    """Return the model's own weight files, and then those of its modules."""
    folders = [model, *(model / module for module in weighted_modules(model))]
    return [path for folder in folders for path in weight_files(folder)]


def is_pickle(path: Path) -> bool:
    return path.suffix == ".bin"


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted({str(name) for name in read_json(index)["weight_map"].values()})
    except (KeyError, AttributeError) as error:
        raise StartupError(f"{index} is malformed: {one_line(error)}") from error
