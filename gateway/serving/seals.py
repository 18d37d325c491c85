"""Encrypts the thoughts that clients hand back unread."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from gateway.config.schema import ServerOptions
from gateway.serving.state import state_folder

log = logging.getLogger("tidemill.responses")

_FILE_NAME = "thought-secret"
# It names the format. Some versions of the library also refuse to encrypt nothing.
_VERSION = b"1"


class Seal:
    def __init__(self, options: ServerOptions) -> None:
        secret = options.thought_secret or _users_secret(options)
        # SIV needs no nonce, so a reply that is generated again has the same bytes.
        self._cipher = AESSIV(hashlib.sha512(secret.encode()).digest())

    def close(self, thought: str) -> str:
        return base64.b64encode(self._cipher.encrypt(_VERSION + thought.encode(), None)).decode()

    def open(self, sealed: str) -> str | None:
        """None if it was changed, or not sealed under this secret."""
        try:
            opened = self._cipher.decrypt(base64.b64decode(sealed), None)
        except (ValueError, InvalidTag):
            return None
        return opened.removeprefix(_VERSION).decode()


def _users_secret(options: ServerOptions) -> str:
    """One for all servers that share the state folder."""
    fresh = secrets.token_hex(32)
    try:
        return _read_or_write(state_folder(options) / _FILE_NAME, fresh)
    except (OSError, ValueError) as error:
        log.warning("Sealed thoughts last only until a restart; set thought_secret: %s", error)
        return fresh


def _read_or_write(path: Path, fresh: str) -> str:
    if not path.exists():
        # Linked once it is whole, since another server may start at the same moment.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(fresh)
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    if not (secret := path.read_text().strip()):
        raise ValueError(f"{path} is empty")
    return secret
