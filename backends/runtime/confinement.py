"""Keeps the paths that clients name inside the folder that the operator has allowed."""

from __future__ import annotations

import os
from pathlib import Path

from backends.contract.errors import StartupError
from backends.weights.weight_files import all_weight_files


def path_within(folder: str, name: str) -> Path:
    """Resolve a path, which may be relative to the folder. No file there may lead out of it."""
    root = Path(folder).expanduser().resolve()
    # One message for all causes, so that a client cannot learn which paths exist.
    refusal = StartupError(f"{name!r:.200} is no path inside lora_dir, once links are resolved")
    try:
        path = (root / name).resolve(strict=True)
        if not path.is_relative_to(root):
            raise refusal
        entries = list(path.iterdir()) if path.is_dir() else []
        entries += path.glob("additional_chat_templates/*")
        if not _are_inside(entries, root):
            raise refusal
        # An index may name any file as a shard.
        if not _are_inside(all_weight_files(path), root):
            raise refusal
    except (OSError, ValueError, RuntimeError):
        raise refusal from None
    return path


def _are_inside(paths: list[Path], root: Path) -> bool:
    return all(Path(os.path.realpath(path)).is_relative_to(root) for path in paths)
