"""The folder in which a server keeps what must outlive it."""

from __future__ import annotations

from pathlib import Path

import platformdirs

from gateway.config.schema import ServerOptions


def state_folder(options: ServerOptions) -> Path:
    """Return the folder. If it is missing, it is made so that only this user can read it."""
    folder = Path(options.state_dir or platformdirs.user_state_dir("tidemill")).expanduser()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder
