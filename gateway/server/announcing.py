"""Lets the user's commands find the servers that the same user runs on this machine."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import psutil

_LOOPBACK = {"//0.0.0.0:": "//127.0.0.1:", "//[::]:": "//[::1]:"}


@contextmanager
def announced(url: str) -> Iterator[None]:
    """Keep a file with this server's address. Where none can be written, commands need --url."""
    for everywhere, loopback in _LOOPBACK.items():
        url = url.replace(everywhere, loopback)
    path = _folder() / f"{os.getpid()}.json"
    with suppress(OSError):
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        path.write_text(json.dumps({"url": url, "started": psutil.Process().create_time()}))
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def announced_urls() -> list[str]:
    """Return the addresses of the servers that run, the oldest first."""
    servers = []
    for path in _folder().glob("*.json"):
        with suppress(OSError, ValueError, KeyError, psutil.Error):
            server = json.loads(path.read_text())
            # One that was killed has left its file, and its id may be another process's by now.
            if abs(psutil.Process(int(path.stem)).create_time() - server["started"]) < 5:
                servers.append((server["started"], server["url"]))
    return [url for _, url in sorted(servers)]


def _folder() -> Path:
    return platformdirs.user_state_path("tidemill") / "servers"
