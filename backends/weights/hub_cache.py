"""The models in Hugging Face's cache, which other programs share."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from backends.contract.errors import StartupError
from backends.weights.gguf_names import gguf_models, model_named
from backends.weights.hub import CHECKPOINT_FILES, DESCRIBING_FILES, without_address
from backends.weights.projector_files import projectors_for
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
    """Yield the models on each repository's main branch. A GGUF file, whole or split, is one."""
    for repository in _repositories(_scan()):
        main = repository.refs.get("main")
        if not main:
            continue
        name = repository.repo_id
        paths = _paths(main)
        for model in gguf_models(paths):
            files = _files(repository, [*model.files, *projectors_for(model.files[0], paths)[:1]])
            modified = max(file.blob_last_modified for file in files)
            yield StoredModel(f"{name}:{model.tag}", STORE, _size(files), modified)
        has_checkpoint = any(file in paths for file in CHECKPOINT_FILES)
        is_described = any(file in paths for file in DESCRIBING_FILES)
        # The download of its only model may have broken off.
        is_empty = not paths
        if has_checkpoint or ((is_described or is_empty) and not gguf_models(paths)):
            ggufs = _files(repository, _with_projectors(_all_paths(repository)))
            size = repository.size_on_disk - _size(ggufs)
            yield StoredModel(name, STORE, size, main.last_modified)


def remove_cached(model: str) -> Removal | None:
    """Delete a repository or one GGUF model of it, in all revisions. None if there is no such."""
    name, has_tag, tag = without_address(model).partition(":")
    cache = _scan()
    repositories = _repositories_named(cache, name)
    if cache is None or not repositories:
        return None
    paths: set[str] = set()
    files = []
    for repository in repositories:
        own_paths = _paths_tagged(repository, tag) if has_tag else _all_paths(repository)
        paths |= own_paths
        files += _files(repository, own_paths)
    if has_tag and not files:
        return None
    # An emptied repository would look like a download that has broken off.
    if any(_all_paths(repository) - paths for repository in repositories):
        deletion = cache.delete_files(*files)
    else:
        revisions = [revision for repository in repositories for revision in repository.revisions]
        # A fork has the same commits, and must not be found by them.
        narrowed = replace(cache, repos=frozenset(repositories))
        deletion = narrowed.delete_revisions(*(revision.commit_hash for revision in revisions))
    deletion.execute()
    for path in (*deletion.repos, *deletion.blobs):
        if path.exists():
            raise StartupError(f"cannot delete {path}; is the cache read-only?")
    return Removal(sorted(paths), deletion.expected_freed_size)


def _repositories_named(cache: HFCacheInfo | None, name: str) -> list[CachedRepoInfo]:
    """Return the repository that is spelled just so, or else all that differ only in case."""
    # The cache has a folder for each spelling that was ever downloaded.
    alike = [repo for repo in _repositories(cache) if repo.repo_id.lower() == name.lower()]
    exact = [repo for repo in alike if repo.repo_id == name]
    return exact or alike


def _scan() -> HFCacheInfo | None:
    from huggingface_hub import scan_cache_dir

    return scan_cache_dir(cache_folder()) if cache_folder().is_dir() else None


def _repositories(cache: HFCacheInfo | None) -> list[CachedRepoInfo]:
    return [repo for repo in cache.repos if repo.repo_type == "model"] if cache else []


def _paths_tagged(repository: CachedRepoInfo, tag: str) -> set[str]:
    """Return the files that `list` shows under a tag, or else those of other revisions."""
    main = repository.refs.get("main")
    listed = set(_paths(main) if main else ())
    for paths in (listed, _all_paths(repository) - listed):
        model = model_named(tag, gguf_models(paths))
        if model:
            # A projector goes with the last model that may use it.
            everything = _all_paths(repository)
            return _with_projectors(everything) - _with_projectors(everything - set(model.files))
    return set()


def _with_projectors(paths: set[str]) -> set[str]:
    """Return the files of all GGUF models among these, with those that may be their projectors."""
    models = gguf_models(paths)
    projectors = (projectors_for(model.files[0], paths) for model in models)
    return set().union(*(model.files for model in models), *projectors)


def _paths(revision: CachedRevisionInfo) -> dict[str, CachedFileInfo]:
    root = revision.snapshot_path
    return {file.file_path.relative_to(root).as_posix(): file for file in revision.files}


def _all_paths(repository: CachedRepoInfo) -> set[str]:
    return {path for revision in repository.revisions for path in _paths(revision)}


def _files(repository: CachedRepoInfo, paths: Collection[str]) -> list[CachedFileInfo]:
    """Return the files at these paths, in all revisions."""
    return [
        file
        for revision in repository.revisions
        for path, file in _paths(revision).items()
        if path in paths
    ]


def _size(files: list[CachedFileInfo]) -> int:
    """Return the bytes of some files, counting a shared blob once."""
    return sum({file.blob_path: file.size_on_disk for file in files}.values())
