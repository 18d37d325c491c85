"""Aliases: names that stand for a model with settings of its own. Each is one JSON file."""

from __future__ import annotations

import json
import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import platformdirs

from backends.contract.errors import StartupError, one_line
from backends.text.files import read_json
from backends.weights.modelfile import Modelfile

STORE = "Alias"
_VERSION = 1
_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?", re.ASCII)
_LONGEST_NAME = 120


@dataclass(frozen=True)
class Alias:
    # A model's name or absolute path, and never another alias.
    model: str
    modelfile: Modelfile
    # A LoRA adapter to merge into the model.
    adapter: str | None = None
    # The absolute path of an mmproj file.
    projector: str | None = None


def alias_files() -> dict[str, Path]:
    """Return the file of each alias, by its name."""
    return {unquote(path.stem): path for path in sorted(_folder().glob("*.json"))}


def find_alias(name: str) -> Alias | None:
    path = alias_files().get(_plain(name))
    if path is None:
        return None
    document = read_json(path)
    if document.pop("version", None) != _VERSION:
        raise StartupError(f"{path} is not an alias of version {_VERSION}; is tidemill too old?")
    try:
        return Alias(**document | {"modelfile": Modelfile(**document["modelfile"])})
    except (KeyError, TypeError) as error:
        raise StartupError(f"{path} is malformed: {one_line(error)}") from error


def check_alias_name(name: str) -> None:
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        raise StartupError(
            f"{name!r:.200} cannot name an alias: use up to {_LONGEST_NAME} letters, digits and "
            "any of . _ -, as in pirate or me/pirate:v2"
        )


def save_alias(name: str, alias: Alias) -> None:
    """Store an alias, in the place of any other of that name."""
    check_alias_name(name)
    # An earlier release can read an alias that has none of the keys that came later.
    given = {key: value for key, value in asdict(alias).items() if value is not None}
    text = json.dumps({"version": _VERSION, **given}, indent=2)
    folder = _folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # A running server must never read half a file.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            new = Path(scratch, "alias")
            new.write_text(text)
            new.replace(folder / f"{quote(_plain(name), safe='')}.json")
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error.strerror}") from error


def remove_alias(name: str) -> bool:
    """Delete an alias, and return whether there was one."""
    path = alias_files().get(_plain(name))
    if path:
        path.unlink()
    return path is not None


def _plain(name: str) -> str:
    return name.lower().removesuffix(":latest")


def _folder() -> Path:
    return platformdirs.user_data_path("tidemill") / "aliases"
