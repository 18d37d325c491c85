"""The models in Hugging Face's cache, which other programs share."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from backends.contract.errors import StartupError
from backends.weights.gguf_names import gguf_models, model_named
from backends.weights.hub import DESCRIBING_FILES, without_address
from backends.weights.stored import StoredModel

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo

STORE = "Hugging Face"


@dataclass(frozen=True)
class Removal:
    # Paths within the repository.
    files: list[str]
    freed_bytes: int


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cached_models() -> Iterator[StoredModel]:
    """Those of each repository's main branch. Each GGUF file, whole or split, is a model."""
    for repository in _repositories(_scan()):
        if not (main := repository.refs.get("main")):
            continue
        name = repository.repo_id
        for model in gguf_models(_paths(main)):
            files = _files(repository, model.files)
            modified = max(each.blob_last_modified for each in files)
            yield StoredModel(f"{name}:{model.tag}", STORE, _size(files), modified)
        if any((main.snapshot_path / each).exists() for each in DESCRIBING_FILES):
            models = gguf_models(_all_paths(repository))
            ggufs = _files(repository, [path for model in models for path in model.files])
            yield StoredModel(
                name, STORE, repository.size_on_disk - _size(ggufs), main.last_modified
            )


def remove_cached(model: str) -> Removal | None:
    """Deletes a repository or one GGUF model of it, in all revisions. None if there is no such."""
    name, colon, tag = without_address(model).partition(":")
    cache = _scan()
    found = [each for each in _repositories(cache) if each.repo_id.lower() == name.lower()]
    # The cache has a folder for each spelling that was ever downloaded.
    found = [each for each in found if each.repo_id == name] or found
    paths = {each: _paths_tagged(each, tag) if colon else _all_paths(each) for each in found}
    files = [file for each in found for file in _files(each, paths[each])]
    if not (cache and (files if colon else found)):
        return None
    if colon:
        deletion = cache.delete_files(*files)
    else:
        # A fork has the same commits, and must not be found by them.
        commits = (one.commit_hash for each in found for one in each.revisions)
        deletion = replace(cache, repos=frozenset(found)).delete_revisions(*commits)
    deletion.execute()
    if left := next(filter(Path.exists, (*deletion.repos, *deletion.blobs)), None):
        raise StartupError(f"cannot delete {left}; is the cache read-only?")
    return Removal(sorted(set().union(*paths.values())), deletion.expected_freed_size)


def _scan() -> HFCacheInfo | None:
    from huggingface_hub import scan_cache_dir

    return scan_cache_dir(cache_folder()) if cache_folder().is_dir() else None


def _repositories(cache: HFCacheInfo | None) -> list[CachedRepoInfo]:
    return [each for each in cache.repos if each.repo_type == "model"] if cache else []


def _paths_tagged(repository: CachedRepoInfo, tag: str) -> set[str]:
    """The files that `list` shows under this tag, or else those that only other revisions have."""
    main = repository.refs.get("main")
    listed = set(_paths(main) if main else ())
    for paths in (listed, _all_paths(repository) - listed):
        model = model_named(tag, gguf_models(paths))
        if model:
            return set(model.files)
    return set()


def _paths(revision: CachedRevisionInfo) -> dict[str, CachedFileInfo]:
    root = revision.snapshot_path
    return {file.file_path.relative_to(root).as_posix(): file for file in revision.files}


def _all_paths(repository: CachedRepoInfo) -> set[str]:
    return {path for revision in repository.revisions for path in _paths(revision)}


def _files(repository: CachedRepoInfo, paths: Collection[str]) -> list[CachedFileInfo]:
    """The files at these paths, in all revisions."""
    return [
        file
        for revision in repository.revisions
        for path, file in _paths(revision).items()
        if path in paths
    ]


def _size(files: list[CachedFileInfo]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in files}.values())
