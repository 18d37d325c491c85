"""Encrypts the reasoning that clients hand back unread."""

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
from gateway.serving.state_folder import state_folder

log = logging.getLogger("tidemill.responses")

_FILE_NAME = "thought-secret"
# It names the format. Some versions of the library also refuse to encrypt nothing.
_VERSION = b"1"


class Seal:
    """Encrypts and authenticates text under the server's `thought_secret`."""

    def __init__(self, options: ServerOptions) -> None:
        secret = options.thought_secret or _stored_secret(options)
        # SIV needs no nonce, so a reply that is generated again has the same bytes.
        self._cipher = AESSIV(hashlib.sha512(secret.encode()).digest())

    def seal(self, text: str) -> str:
        encrypted = self._cipher.encrypt(_VERSION + text.encode(), None)
        return base64.b64encode(encrypted).decode()

    def unseal(self, sealed: str) -> str | None:
        """Return the text, or None if it was changed or sealed under another secret."""
        try:
            opened = self._cipher.decrypt(base64.b64decode(sealed), None)
        except (ValueError, InvalidTag):
            return None
        return opened.removeprefix(_VERSION).decode()


def _stored_secret(options: ServerOptions) -> str:
    """Return the secret of all servers that share the state folder, making it if need be."""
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
    secret = path.read_text().strip()
    if not secret:
        raise ValueError(f"{path} is empty")
    return secret
