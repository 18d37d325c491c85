"""Tells whether a model's files have changed, without reading them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from backends.contract.errors import StartupError
from backends.models.decision_settings import DECISION_FILES
from backends.runtime.files import ModelFiles, find_files
from backends.runtime.options import LocalOptions
from backends.weights import lora
from backends.weights.open_files import FileChangedError, OpenFiles
from backends.weights.weight_files import all_weight_files

# What a load may read in a model's folder, besides the weights. Logs and notes may lie there too.
_METADATA_FILES = (
    "*config*.json",
    "*.index.json",
    "modules.json",
    "[0-9]*_*/config.json",
    "*.py",
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*.model",
    "tekken.json",
    "*tokens*.json",
    "chat_template*",
    "additional_chat_templates/*",
    *DECISION_FILES,
)
# Of those, the ones that decide only how a request is treated.
_REQUEST_FILES = (
    "generation_config.json",
    "chat_template*",
    "additional_chat_templates/*",
    *DECISION_FILES,
)


@dataclass(frozen=True)
class _Stamp:
    inode: int
    size: int
    modified: int
    # Unlike the time of modification, `cp -p` and `rsync` cannot set this one back.
    changed: int


class FileStamps:
    """The state of all files that decide a model's replies. Make it before any of them is read."""

    def __init__(self, options: LocalOptions, files: ModelFiles) -> None:
        self._options = options
        # A file that stayed open would keep its room on the disk after it is removed.
        self._files = replace(files, opened=OpenFiles())
        self._own_stamps = self._take_own()
        self._stamps = self._own_stamps | self._updated_stamps()
        if files.updated and options.updated_state not in (None, state_of_weights(files.updated)):
            raise StartupError(
                f"{files.updated} no longer has the weights of version {options.weight_version}; "
                "update them again"
            )

    def check(self) -> None:
        """Raise `StartupError` if a file has been written, replaced, added or removed since."""
        now = self._take()
        for path in sorted(now.keys() | self._stamps.keys()):
            if now.get(path) != self._stamps.get(path):
                raise FileChangedError(path)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Blame a failure on a changed file, if any: a half-written one can cause any error."""
        try:
            yield
        except Exception:
            self.check()
            raise

    def are_outdated(self) -> bool:
        """Tell whether the files have changed, or the model's name now means other ones.

        An update's folder does not count: a trainer removes it, or fills it for the next update.
        """
        try:
            return self._take_own() != self._own_stamps or find_files(self._options) != self._files
        except StartupError:
            return True

    def has_weights_of(self, other: FileStamps) -> bool:
        """Tell whether the two differ at most in chat templates and generation configs."""
        if self._files.sources != other._files.sources:
            return False
        return self._weight_stamps() == other._weight_stamps()

    def _weight_stamps(self) -> dict[Path, _Stamp | None]:
        template = self._options.chat_template
        own_template = Path(template).expanduser() if template else None
        return {
            path: stamp
            for path, stamp in self._stamps.items()
            if path != own_template and not any(path.match(pattern) for pattern in _REQUEST_FILES)
        }

    def _take(self) -> dict[Path, _Stamp | None]:
        return self._take_own() | self._updated_stamps()

    def _take_own(self) -> dict[Path, _Stamp | None]:
        return {path: _stamp(path) for path in self._own_paths()}

    def _updated_stamps(self) -> dict[Path, _Stamp | None]:
        updated = self._files.updated
        return {path: _stamp(path) for path in all_weight_files(updated)} if updated else {}

    def _own_paths(self) -> list[Path]:
        weights = self._files.weights
        adapter = self._files.adapter
        paths = all_weight_files(weights)
        if self._files.projectors:
            paths += self._files.projectors.paths
        for folder in (weights, adapter):
            if folder and folder.is_dir():
                for pattern in _METADATA_FILES:
                    paths += folder.glob(pattern)
        if adapter:
            paths.append(adapter / lora.WEIGHTS)
        if self._options.chat_template:
            paths.append(Path(self._options.chat_template).expanduser())
        return paths


def state_of_weights(folder: Path) -> str:
    """Return a text that changes when a folder's weights are written, but not with a new link."""
    stamps = map(_stamp, all_weight_files(folder))
    return repr([stamp and (stamp.size, stamp.modified) for stamp in stamps])


def stamps_in(path: Path) -> dict[Path, _Stamp | None]:
    """Return the state of a file, or of those in a folder."""
    return {each: _stamp(each) for each in (list(path.glob("*")) or [path])}


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
