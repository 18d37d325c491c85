"""One revision of a hub repository: as far as it is in the cache, or as the hub has it."""

from __future__ import annotations

import glob
import logging
import queue
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError, one_line
from backends.contract.sizes import format_size

log = logging.getLogger("tidemill.model")


class MissingModelError(StartupError):
    pass


class IncompleteModelError(MissingModelError):
    def __init__(self, model: str, lacking: str) -> None:
        super().__init__(f"{model} is incomplete: it lacks {lacking}; finish it with tidemill pull")


class NoSuchRevisionError(MissingModelError):
    pass


@dataclass
class DownloadProgress:
    """The bytes of the files that are being fetched. Another thread may watch it, or cancel."""

    total: int = 0
    completed: int = 0
    is_cancelled: bool = False


class Snapshot:
    """The files of a revision that are in the cache."""

    def __init__(self, repository: str, folder: Path, paths: Collection[str]) -> None:
        self.repository = repository
        self.folder = folder
        self.paths = paths

    @staticmethod
    def cached(repository: str, revision: str | None) -> Snapshot:
        folder = _cached_folder(repository, revision)
        files = filter(Path.is_file, folder.rglob("*"))
        return Snapshot(repository, folder, {file.relative_to(folder).as_posix() for file in files})

    def fetch(self, paths: Collection[str]) -> None:
        """See to it that these files are in `folder`."""
        if missing := [path for path in paths if path not in self.paths]:
            raise IncompleteModelError(self.repository, missing[0])

    def can_do_with(self, paths: Collection[str]) -> bool:
        """Tell, after `fetch` has failed, whether to go on with these of its files."""
        return False


class RemoteSnapshot(Snapshot):
    """All files of a revision, which are downloaded when they are asked for."""

    def __init__(
        self,
        repository: str,
        revision: str | None,
        seconds: float,
        progress: DownloadProgress | None = None,
    ) -> None:
        """Ask the hub, and give up after `seconds`. `progress` takes the place of progress bars."""
        commit, self._sizes = _listing_within(seconds, repository, revision)
        self._revision = revision
        self._progress = progress
        self._wanted: set[str] = set()
        self._is_cached = False
        # Until it is known, the folder is one that does not exist.
        folder = Path("/nonexistent")
        with suppress(MissingModelError):
            folder = _cached_folder(repository, revision)
            self._is_cached = folder.name == commit
        super().__init__(repository, folder, self._sizes.keys())

    def fetch(self, paths: Collection[str]) -> None:
        from huggingface_hub import HfApi

        if absent := [path for path in paths if path not in self.paths]:
            raise MissingModelError(f"{self.repository} lacks its file {absent[0]}")
        # All of them each time, in case the branch has moved on meanwhile.
        self._wanted.update(paths)
        missing = [path for path in paths if not self._has(path)]
        if not missing:
            return
        size = sum(self._sizes[path] for path in missing)
        log.info("Downloading %s of %s", format_size(size), self.repository)
        try:
            folder = HfApi().snapshot_download(
                self.repository,
                revision=self._revision,
                allow_patterns=[glob.escape(path) for path in self._wanted],
                tqdm_class=_bar_for(self._progress, size) if self._progress else None,
            )
        except Exception as error:
            raise _not_supplied(self.repository, error) from error
        self.folder = Path(folder)
        self._is_cached = True

    def can_do_with(self, paths: Collection[str]) -> bool:
        # Whoever watches a download has asked for it, and must hear that it failed.
        return self._progress is None and all(map(self._has, paths))

    def _has(self, path: str) -> bool:
        return self._is_cached and (self.folder / path).exists()


def _cached_folder(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        # Asking for no file, since other programs download other sets of them than we do.
        how: dict[str, Any] = {"allow_patterns": [], "local_files_only": True}
        return Path(snapshot_download(repository, revision=revision, **how))
    except (OSError, ValueError) as error:
        raise MissingModelError(
            f"the model {repository!r} is not on this machine; get it with tidemill pull"
        ) from error


def _listing_within(
    seconds: float, repository: str, revision: str | None
) -> tuple[str, Mapping[str, int]]:
    """Return a revision's commit and its files' sizes.

    The hub's client waits for ever, and so may a name lookup. Hence the thread.
    """
    from huggingface_hub import HfApi, RepoFile

    outcomes: queue.SimpleQueue[tuple[str, Mapping[str, int]] | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            hub = HfApi()
            commit = str(hub.model_info(repository, revision=revision, timeout=seconds).sha)
            tree = hub.list_repo_tree(repository, revision=commit, recursive=True)
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
            outcomes.put((commit, sizes))
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        outcome = outcomes.get(timeout=seconds)
    except queue.Empty:
        outcome = TimeoutError(f"it has not answered in {seconds:g} s")
    if isinstance(outcome, Exception):
        raise _not_supplied(repository, outcome) from outcome
    return outcome


def _not_supplied(repository: str, error: Exception) -> MissingModelError:
    from huggingface_hub.errors import RevisionNotFoundError

    kind = NoSuchRevisionError if isinstance(error, RevisionNotFoundError) else MissingModelError
    return kind(
        f"the model {repository!r} is no local path or short name, and the hub did not supply it "
        f"(a gated one needs HF_TOKEN): {one_line(error)[:300]}"
    )


def _bar_for(progress: DownloadProgress, total: int) -> Any:
    """Return a class of progress bars that show nothing, and count in `progress` instead."""
    from tqdm import tqdm

    progress.total = total
    progress.completed = 0

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            settings["disable"] = True
            super().__init__(*arguments, **settings)
            self._counts_bytes = settings.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            if progress.is_cancelled:
                raise InterruptedError("the download was cancelled")
            self.n += n or 0
            # One bar counts the bytes received, and another those written.
            if self._counts_bytes:
                progress.completed = min(total, max(progress.completed, int(self.n)))

    return Bar
