"""From a data URL, bare base64, or a file or web URL, to a bounded number of bytes."""

from __future__ import annotations

import asyncio
import base64
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from backends.contract.errors import RequestError, StartupError
from backends.vision.fetch import Fetcher
from backends.vision.limits import SIZE_KEYS, MediaLimits

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{0,30}):")


class Sources:
    def __init__(self, limits: MediaLimits, local_folder: str | None) -> None:
        self._fetcher = Fetcher(limits)
        self._folder = Path(local_folder).expanduser().resolve() if local_folder else None
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"allowed_local_media_path: {local_folder} is not a folder")

    async def read(self, source: str, max_bytes: int) -> bytes:
        scheme = match[1].lower() if (match := _SCHEME.match(source)) else None
        if scheme in ("http", "https"):
            return await self._fetcher.get(source, max_bytes)
        if scheme == "file":
            data = await asyncio.to_thread(self._read_file, source, max_bytes + 1)
        elif scheme in ("data", None):
            data = await asyncio.to_thread(_decode, _payload(source) if scheme else source)
        else:
            raise RequestError(f"a URL's scheme must be data, http, https or file, not {scheme}")
        check_size(data, max_bytes)
        return data

    def _read_file(self, url: str, count: int) -> bytes:
        if self._folder is None:
            raise RequestError("file URLs need the server's --allowed-local-media-path")
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path), strict=True))
            inside = parts.netloc in ("", "localhost") and path.is_relative_to(self._folder)
            if inside and path.is_file():
                with path.open("rb") as file:
                    return file.read(count)
        except (OSError, ValueError):
            pass
        # One message for all causes, so that it does not tell which files exist elsewhere.
        raise RequestError("the URL names no readable file under --allowed-local-media-path")


def check_size(data: bytes, max_bytes: int) -> None:
    if len(data) > max_bytes:
        raise RequestError(f"the file exceeds the limit of {max_bytes} bytes ({SIZE_KEYS})")


def _payload(url: str) -> str:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("a data URL must have the form data:TYPE;base64,DATA")
    return payload


def _decode(text: str) -> bytes:
    try:
        compact = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(compact + b"=" * (-len(compact) % 4), b"-_", validate=True)
    except ValueError:
        raise RequestError("the data is neither a URL nor valid base64") from None
