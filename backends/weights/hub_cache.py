"""The models in Hugging Face's cache, which other programs share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from backends.contract.errors import StartupError
from backends.weights.hub import DESCRIBING_FILES, NO_MODEL, without_address
from backends.weights.stored import StoredModel

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo

STORE = "Hugging Face"
_GGUF_TYPE = re.compile(
    r"[-._]([it]?q\d\w*|[a-z0-9]+)(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE | re.ASCII
)


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cached_models() -> Iterator[StoredModel]:
    """Those of each repository's main branch. Each GGUF type is a model of its own."""
    for repository in _repositories(_scan()):
        if not (main := repository.refs.get("main")):
            continue
        name, size = repository.repo_id, repository.size_on_disk
        for kind, files in _ggufs(repository).items():
            size -= (own := sum({each.blob_path: each.size_on_disk for each in files}.values()))
            if main.files & files:
                modified = max(each.blob_last_modified for each in files)
                yield StoredModel(f"{name}:{kind}", STORE, own, modified)
        if any((main.snapshot_path / each).exists() for each in DESCRIBING_FILES):
            yield StoredModel(name, STORE, size, main.last_modified)


def remove_cached(model: str) -> int | None:
    """A repository with all its revisions, or one GGUF type of it. Returns the bytes freed, or
    None if there is no such model."""
    name, _, kind = without_address(model).lower().partition(":")
    cache = _scan()
    found = [each for each in _repositories(cache) if each.repo_id.lower() == name]
    files = [file for each in found for file in _ggufs(each).get(kind.upper(), ())]
    if not (cache and (files if kind else found)):
        return None
    if kind:
        deletion = cache.delete_files(*files)
    else:
        # A fork has the same commits, and must not be found by them.
        commits = (one.commit_hash for each in found for one in each.revisions)
        deletion = replace(cache, repos=frozenset(found)).delete_revisions(*commits)
    deletion.execute()
    if left := next(filter(Path.exists, (*deletion.repos, *deletion.blobs)), None):
        raise StartupError(f"cannot delete {left}; is the cache read-only?")
    return deletion.expected_freed_size


def _scan() -> HFCacheInfo | None:
    from huggingface_hub import scan_cache_dir

    return scan_cache_dir() if cache_folder().is_dir() else None


def _repositories(cache: HFCacheInfo | None) -> list[CachedRepoInfo]:
    return [each for each in cache.repos if each.repo_type == "model"] if cache else []


def _ggufs(repository: CachedRepoInfo) -> dict[str, set[CachedFileInfo]]:
    by_type = defaultdict(set)
    for file in (file for revision in repository.revisions for file in revision.files):
        first_part = re.sub(r"-\d{5}-of-", "-00001-of-", file.file_name)
        if (kind := _GGUF_TYPE.search(first_part)) and not NO_MODEL.search(first_part):
            by_type[kind[1].upper()].add(file)
    return by_type
