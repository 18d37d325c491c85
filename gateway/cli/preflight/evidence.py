"""Hashes of what went into a preflight, and of what came out."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_hashes(model: Path) -> dict[str, str]:
    files = [model] if model.is_file() else sorted(filter(Path.is_file, model.iterdir()))
    return {path.name: _sha256(path) for path in files}


def write_checksums(folder: Path) -> None:
    """List the hash of every file in a folder, as `sha256sum --check` reads them."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    lines = [f"{_sha256(path)}  {path.relative_to(folder).as_posix()}\n" for path in files]
    (folder / "SHA256SUMS").write_text("".join(lines))
